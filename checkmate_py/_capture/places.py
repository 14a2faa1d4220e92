"""Finds the user's own line among a stack's frames."""

import os
import re
import sysconfig
from importlib import resources

Frames = list[tuple[str, str]]
"""Files and line numbers, innermost last."""

_TORCH, _OURS = (f"{resources.files(package)}{os.sep}" for package in ("torch", "checkmate_py"))
_LIBRARIES = (sysconfig.get_path("purelib"), sysconfig.get_path("stdlib"))


def frames_in(stack: str) -> Frames:
    return re.findall(r'File "(.+)", line (\d+)', stack)


def _outside(frames: Frames) -> Frames:
    return [frame for frame in frames if not frame[0].startswith((_TORCH, _OURS))]


def is_users(frames: Frames) -> bool:
    """Whether the innermost line is outside the installed libraries."""
    return bool(frames) and not frames[-1][0].startswith(_LIBRARIES)


def source_line(frames: Frames) -> str:
    """The innermost line outside PyTorch, without its folder."""
    return "".join(f"{os.path.basename(file)}:{line}" for file, line in _outside(frames)[-1:])


def place(frames: Frames) -> str:
    """The innermost line outside PyTorch and, if that is in a library, the user's own line that leads there."""
    outside = _outside(frames)
    own = [frame for frame in outside if not frame[0].startswith(_LIBRARIES)]
    shown = dict.fromkeys((outside or [frame for frame in frames if not frame[0].startswith(_OURS)])[-1:] + own[-1:])
    return "".join(f", {'called from' if at else 'at'} {file}:{line}" for at, (file, line) in enumerate(shown))
