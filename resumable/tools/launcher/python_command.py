"""Reading a command such as `python -u train.py --lr 0.1`, and running its script as Python would."""

import importlib.machinery
import os
import re
import runpy
import shutil
import sys
from collections.abc import Sequence
from typing import NamedTuple, Self

# Python's options that only set up the interpreter. After any other, such as -i or -S, the command is left as it is.
_PLAIN_OPTION = re.compile(r"-[bBEIOPqsuv]+|-[WX].+")
_OPTIONS_WITH_VALUE = ("-W", "-X")


class PythonCommand(NamedTuple):
    """A command that runs a script.

    Args:
        interpreter: The program and its options.
        mode: "-m" for a module, "-c" for a line of code, and "" for a file.
        target: The module, the code or the file.
        arguments: The script's own.
    """

    interpreter: list[str]
    mode: str
    target: str
    arguments: list[str]

    @classmethod
    def parse(cls, words: Sequence[str]) -> Self | None:
        """Read a command's `words`. Returns None unless they run a module, code or a .py file in a usual way."""
        interpreter = [words[0]]
        rest = list(words[1:])
        while rest and (rest[0] in _OPTIONS_WITH_VALUE or _PLAIN_OPTION.fullmatch(rest[0])):
            length = 2 if rest[0] in _OPTIONS_WITH_VALUE else 1
            interpreter += rest[:length]
            del rest[:length]
        if len(rest) >= 2 and rest[0] in ("-m", "-c"):
            return cls(interpreter, rest[0], rest[1], rest[2:])
        if rest and rest[0].endswith(".py") and os.path.isfile(rest[0]):
            return cls(interpreter, "", rest[0], rest[1:])
        return None

    @property
    def uses_this_python(self) -> bool:
        """Whether its interpreter is the one that is running, in the same virtual environment."""
        program = shutil.which(self.interpreter[0])
        if not program:
            return False
        is_same_environment = os.path.samefile(os.path.dirname(program) or ".", os.path.dirname(sys.executable))
        return is_same_environment and os.path.samefile(program, sys.executable)

    @property
    def words(self) -> list[str]:
        """The whole command."""
        return [*self.interpreter, *([self.mode] if self.mode else []), self.target, *self.arguments]

    @property
    def import_directory(self) -> str:
        """What Python puts first in `sys.path` for it."""
        if self.mode == "-c":
            return ""
        return os.getcwd() if self.mode == "-m" else os.path.dirname(os.path.realpath(self.target))

    def set_arguments(self) -> None:
        """Make `sys.argv` what Python would make it."""
        sys.argv[:] = [self.mode or self.target, *self.arguments]
        sys.orig_argv[:] = self.words

    def run(self) -> None:
        """Run the script in the module `__main__`, which must still be empty.

        `runpy.run_path` would use a module that is gone before `atexit`'s functions and other threads have ended.
        """
        namespace = vars(sys.modules["__main__"])
        if self.mode == "-m":
            runpy._run_module_as_main(self.target)  # type: ignore[attr-defined]  # It is what `python -m` calls.
        elif self.mode == "-c":
            exec(compile(self.target, "<string>", "exec", dont_inherit=True), namespace)
        else:
            path = os.path.join(os.getcwd(), self.target)
            loader = importlib.machinery.SourceFileLoader("__main__", path)
            namespace.update(__file__=path, __cached__=None, __loader__=loader)
            exec(compile(loader.get_data(path), path, "exec", dont_inherit=True), namespace)
