"""Whether the other threads of the process leave room to capture a stream.

While any stream is capturing, CUDA fails every thread's attempt to synchronise the device. Our own
captures hold the GIL, so only a thread that is already in a call of C code can make one.
"""

import sys
import threading
from types import FrameType

from .background import THREAD_NAME
from .loans import Collector


def _is_parked(frame: FrameType | None) -> bool:
    """Whether a thread is in a call that the standard library makes, as a waiting worker is."""
    if frame is None or frame.f_code.co_name == "run":  # which calls whatever it was given
        return False
    return frame.f_globals.get("__name__", "").partition(".")[0] in sys.stdlib_module_names


def may_capture() -> bool:
    me, frames = threading.get_ident(), sys._current_frames()
    return all(
        thread.ident == me
        or isinstance(thread, Collector)
        or thread.name.startswith(THREAD_NAME)
        or _is_parked(frames.get(thread.ident or 0))
        for thread in threading.enumerate()
    )
