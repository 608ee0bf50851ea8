"""`resumable.testing`: prove in your own tests that a training script resumes exactly."""

from resumable.tools.check import Verdict, assert_resumes_exactly, check

__all__ = ["Verdict", "assert_resumes_exactly", "check"]
