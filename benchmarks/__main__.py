"""`python -m benchmarks [NAME ...]`: print each figure beside its target; exit 1 on a miss.

A benchmark that has `PARTS` can run just one of them, as in `tuner:pinyin_stream`.
"""

import sys
import time
from importlib import import_module

NAMES = (
    "video_speed",
    "dali_reader",
    "layouts",
    "meter_accuracy",
    "ranks",
    "scale",
    "report",
    "mix_speed",
    "mix_scale",
    "pinyin_speed",
    "image_speed",
    "shards",
    "overheads",
    "watch",
    "tuner",
)

if __name__ == "__main__":
    chosen = [word.partition(":")[::2] for word in sys.argv[1:] or NAMES]
    if unknown := {name for name, _ in chosen} - set(NAMES):
        sys.exit(f"No benchmark named {', '.join(unknown)}. Choose from {', '.join(NAMES)}.")
    met, began = [], time.monotonic()
    for name, part in chosen:
        module = import_module(f"benchmarks.{name}")
        parts = getattr(module, "PARTS", {})
        if part and part not in parts:
            sys.exit(f"{name} has no part named {part}. Its parts: {', '.join(parts) or 'none'}.")
        print(f"\n{name}: {module.__doc__.splitlines()[0]}", flush=True)
        for claim in parts[part]() if part else module.claims():
            met.append(claim.met)
            print(claim, flush=True)
        print(f"        {(time.monotonic() - began) / 60:.1f} minutes so far", flush=True)
    sys.exit(0 if all(met) else 1)
