"""`python -m benchmarks [NAME ...]`: print each figure beside its target; exit 1 on a miss."""

import sys
from importlib import import_module

NAMES = (
    "video_speed",
    "meter_accuracy",
    "ranks",
    "scale",
    "report",
    "mix_speed",
    "mix_scale",
    "pinyin_speed",
    "image_speed",
    "overheads",
    "tuner",
)

if __name__ == "__main__":
    chosen = sys.argv[1:] or NAMES
    if unknown := set(chosen) - set(NAMES):
        sys.exit(f"No benchmark named {', '.join(unknown)}. Choose from {', '.join(NAMES)}.")
    met = []
    for name in chosen:
        module = import_module(f"benchmarks.{name}")
        print(f"\n{name}: {module.__doc__.splitlines()[0]}", flush=True)
        for claim in module.claims():
            met.append(claim.met)
            print(claim, flush=True)
    sys.exit(0 if all(met) else 1)
