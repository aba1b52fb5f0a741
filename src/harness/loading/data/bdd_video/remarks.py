"""What is odd about the videos in an index, for `task=scan`."""

import os

import pyarrow as pa
import pyarrow.compute as pc

from harness.loading.data.bdd_video.dali_graphs import CODECS
from harness.loading.workload import Remark
from harness.storage.location import Location


def video_remarks(root: Location, index: pa.Table, span: int) -> dict[str, Remark]:
    frames, stated, codec = pc.field("frames"), pc.field("header_frames"), pc.field("codec")
    oddities = {
        "rotation": (
            pc.field("orientation") != 0,
            "have a rotation tag, which we apply and many loaders don't",
        ),
        "variable_frame_rate": (pc.field("variable_rate"), "have a variable frame rate"),
        "false_frame_count": ((stated > 0) & (stated != frames), "state a false frame count"),
        "colour": (
            ~pc.field("plain_colour"),
            "are not 8-bit BT.601, so DALI may shift their colours",
        ),
        "codec_dali_cpu": (~codec.isin(CODECS["cpu"]), "have a codec that dali_cpu leaves to PyAV"),
        "codec_dali_gpu": (~codec.isin(CODECS["gpu"]), "have a codec that dali_gpu can't decode"),
        "too_short": (frames < span, "are too short for a clip"),
    }
    readable = index.filter(pc.field("error").is_null())
    return {
        kind: Remark(
            what, [str(root / os.fsdecode(n)) for n in readable.filter(odd)["name"].to_pylist()]
        )
        for kind, (odd, what) in oddities.items()
    }
