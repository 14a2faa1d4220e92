"""Buffer sharing on any schedule, after Caffe2's memonger. It imports no torch."""

from .sharing import Sharing, share_buffers

__all__ = ["Sharing", "share_buffers"]
