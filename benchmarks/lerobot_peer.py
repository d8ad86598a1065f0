"""LeRobot's side of `lerobot.py`, which runs it in LeRobot's environment, without obsbuf.

It prints its fastest settings, and then loads some batches for each line of input.
"""

import sys
import time
from pathlib import Path


def main(root, batch, batches, cores):
    import numpy as np
    from lerobot.datasets import video_utils
    from lerobot.datasets.lerobot_dataset import LeRobotDataset
    from torch.utils.data import DataLoader, RandomSampler

    offsets = {"observation.images.top": [-1, 0], "observation.state": [-1, 0], "action": range(16)}
    times = {key: [step / 30 for step in steps] for key, steps in offsets.items()}

    def started(backend, workers, batches):
        video_utils._default_decoder_cache.clear()  # forked workers would share its open files
        dataset = LeRobotDataset("local/set", root, delta_timestamps=times, video_backend=backend)
        sampler = RandomSampler(dataset, num_samples=batch * batches)
        loader = DataLoader(
            dataset, batch, sampler=sampler, num_workers=workers, persistent_workers=workers > 0
        )
        seconds(loader)  # starts the workers, and opens their decoders
        return loader

    def seconds(loader):
        start = time.perf_counter()
        for _ in loader:
            pass
        return time.perf_counter() - start

    choices = [("torchcodec", workers) for workers in (0, cores, 2 * cores)]
    choices, trial = [*choices, ("pyav", cores)], max(1, batches // 2)
    backend, workers = min(choices, key=lambda each: seconds(started(*each, trial)))
    loader = started(backend, workers, batches)
    np.save(Path(root).with_name("frames.npy"), loader.dataset[9]["observation.images.top"])
    print(f"{backend}, {workers} workers", flush=True)
    for _ in sys.stdin:
        print(seconds(loader), flush=True)


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:]))
