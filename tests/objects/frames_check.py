"""Checks of all that depends on Python's version. It needs no other package, so that any Python can run it."""

import dis
import sys

from resumable.objects.control_flow import for_loop_at, instruction_of, is_leaving_loop, is_needed
from resumable.objects.frames import raise_in, read_variables, set_variable

COUNT = 0


class Probe:
    """Calls `on_next` with the frame that asks for an item, and `on_drop` with it when it drops this iterator."""

    def __init__(self, on_next=lambda frame: None, on_drop=lambda frame: None):
        self.on_next = on_next
        self.on_drop = on_drop
        self.items = iter(range(2))

    def __iter__(self):
        return self

    def __next__(self):
        self.frame = sys._getframe(1)
        self.on_next(self.frame)
        return next(self.items)

    def __del__(self):
        self.on_drop(self.frame)


def check_setting_variables():
    def overwrite(frame):
        for key, variable in read_variables([frame]).items():
            if variable.name in ("plain", "shared", "argument", "COUNT"):
                set_variable([frame], key, 7)
        set_variable([frame], f"{frame.f_code.co_qualname}():unbound", 7)

    def script(argument, untouched):
        global COUNT
        plain = shared = 0
        for _ in Probe(overwrite):
            if untouched is None:
                unbound = COUNT = 0
        return plain, (lambda: shared)(), argument, unbound, COUNT, untouched

    assert script(0, 1) == (7, 7, 7, 7, 7, 1)


def check_leaving():
    seen = []

    def script(how):
        for _ in Probe(on_drop=lambda frame: seen.append(is_leaving_loop(frame))):
            if how == "break":
                break
            if how == "return":
                return how
            if how == "error":
                int(how)

    for how in "break", "return", "error":
        try:
            script(how)
        except ValueError:
            how = None
    assert seen == [True, True, False], seen


def check_raising_after_a_break():
    try:
        for _ in Probe(on_drop=lambda frame: raise_in(frame, KeyError())):
            break
        has_gone_on = True
    except KeyError:
        has_gone_on = False
    assert not has_gone_on and sys.gettrace() is None


def check_loops():
    seen = []
    note = lambda frame: seen.append(for_loop_at(frame.f_code, frame.f_lasti))  # noqa: E731
    total = 0
    for item in Probe(note):
        total, last = total + item, item
    assert seen[0].assigned == {"item", "total", "last"} and not seen[0].may_be_left and last == 1
    for item in Probe(note):
        if item:
            break
    assert seen[-1].may_be_left
    for _ in Probe(note):
        try:
            int("")
        except ValueError:
            is_inside = (lambda: instruction_of(sys._getframe(1)) in seen[-1].inside)()
    assert is_inside and not seen[-1].may_be_left and "is_inside" in seen[-1].assigned
    assert [item for item in Probe(note)] == [0, 1] and seen[-1] is None


def check_what_is_needed():
    def script(items, carried):
        for item in items:
            scratch = item + carried
            carried, printed = scratch, item
        return printed

    code = script.__code__
    head = next(each.offset for each in dis.get_instructions(code) if each.opname == "FOR_ITER")
    assert {name for name in code.co_varnames if is_needed(code, head, name)} == {"carried", "printed"}


if __name__ == "__main__":
    for name, check in list(globals().items()):
        if name.startswith("check_"):
            check()
            print(name)
