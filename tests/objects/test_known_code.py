"""Telling from compiled code whether a name carries anything into the next step."""

import pytest

from resumable.objects.known_code import KnownCode

ONLY_WRITTEN = [
    "self.x = h",
    "h, self.x = h",
    "self.x = h\nreturn self.x * 2",
    "self.x['layer'] = h",
    "self.x.append(h)",
    "self.x.clear()\nself.x.extend(h)",
]
READ = [
    "h = h + self.x\nself.x = h",
    "self.x = self.x * h",
    "self.x += h",
    "self.x['layer'] += h",
    "self.x.add_(h)\nself.x = h",
    "if h:\n    self.x = h\nreturn self.x",
    "for item in h:\n    item + self.x\n    self.x = item",
    "h.x = h\nreturn self.x",
    "y = getattr(self, 'x', None)\nself.x = h",
    "y = [self.x for _ in h]\nself.x = h",
    "setattr(self, h, h)",
]


@pytest.mark.parametrize("body", ONLY_WRITTEN + READ)
def test_a_name_is_only_written_if_no_way_through_the_code_reads_its_old_value(body):
    namespace = {"__name__": "script"}
    exec("def forward(self, h):\n" + "".join(f"    {line}\n" for line in body.splitlines()), namespace)
    code = KnownCode()
    code.add([type("Layer", (), {"forward": namespace["forward"]})])
    assert code.is_only_written("x") == (body in ONLY_WRITTEN)
