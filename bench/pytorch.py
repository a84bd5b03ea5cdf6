"""Times PyTorch's nn.LSTM on a GPU as its users call it, for docs/performance/gpu-kernels.md."""

import itertools
import statistics
import time

import torch

STEPS = 256


def median_microseconds(dtype: torch.dtype, hidden: int, batch: int) -> float:
    lstm = torch.nn.LSTM(hidden, hidden, device="cuda", dtype=dtype)
    x = torch.rand(STEPS, batch, hidden, device="cuda", dtype=dtype)
    times = []
    with torch.inference_mode():
        for _ in range(24):
            began = time.perf_counter()
            lstm(x)
            torch.cuda.synchronize()
            times.append(1e6 * (time.perf_counter() - began))
    return statistics.median(times[3:])


def main() -> None:
    print(f"PyTorch {torch.__version__} on {torch.cuda.get_device_name()}, forward")
    types = (torch.float16, torch.bfloat16, torch.float32)
    for dtype, hidden, batch in itertools.product(types, (256, 512), (1, 32)):
        microseconds = median_microseconds(dtype, hidden, batch)
        print(f"{dtype}, hidden {hidden}, batch {batch}: {microseconds:.0f} us")


if __name__ == "__main__":
    main()
