"""Small LeRobot datasets, whose rows and frames say where they are."""

import io
import itertools
import json

import numpy as np
import pytest
from PIL import Image

av = pytest.importorskip("av", reason="needs the extra lerobot")
pa = pytest.importorskip("pyarrow", reason="needs the extra lerobot")
pq = pytest.importorskip("pyarrow.parquet", reason="needs the extra lerobot")

FPS, TOP, TASKS = 10, "observation.images.top", ["push", "pull é"]
DATA = {2: "data/chunk-000/episode_{:06d}.parquet", 3: "data/chunk-000/file-{:03d}.parquet"}
VIDEO = {
    2: f"videos/chunk-000/{TOP}/episode_{{:06d}}.mp4",
    3: f"videos/{TOP}/chunk-000/file-{{:03d}}.mp4",
}
EPISODES = {2: "meta/episodes.jsonl", 3: "meta/episodes/chunk-000/file-000.parquet"}
_TEMPLATES = {
    2: {
        "data_path": "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet",
        "video_path": "videos/chunk-{episode_chunk:03d}/{video_key}/"
        "episode_{episode_index:06d}.mp4",
    },
    3: {
        "data_path": "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet",
        "video_path": "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4",
    },
}


def frames(serials):
    """Eight black or white bars, which are the bits of the serial and survive any codec."""
    bits = np.unpackbits(np.array(serials, np.uint8)[:, None], axis=1) * np.uint8(255)
    return np.tile(bits.repeat(8, 1)[:, None, :, None], (1, 64, 1, 3))


def serials_of(images):
    return np.packbits(np.asarray(images)[..., 32, 4::8, 1] > 127, axis=-1)[..., 0]


def write_video(
    path, images, codec="libx264", options=None, *, rate=FPS, times=None, pixels="yuv420p", **muxer
):
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w", options=muxer) as file:
        stream = file.add_stream(codec, rate, options or {"g": "2"})
        coder = stream.codec_context
        coder.height, coder.width, coder.pix_fmt = *images.shape[1:3], pixels
        for image, time in zip(images, times or itertools.count(), strict=False):
            frame = av.VideoFrame.from_ndarray(image, "rgb24" if image.ndim == 3 else pixels)
            frame.pts = time
            file.mux(stream.encode(frame))
        file.mux(stream.encode())


def decoded(path):
    # A frame's own conversion keeps threads, on which a later fork from another thread hangs.
    convert = av.video.reformatter.VideoReformatter().reformat
    with av.open(str(path)) as file:
        return np.stack([convert(f, format="rgb24").to_ndarray() for f in file.decode(video=0)])


def write_table(path, rows, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".jsonl":
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    else:
        pq.write_table(pa.Table.from_pylist(rows) if type(rows) is list else rows, path, **options)


def edit_table(path, change, **options):
    """`change` is given the list of rows."""
    if path.suffix == ".jsonl":
        change(rows := [json.loads(line) for line in path.read_text().splitlines()])
    else:
        change(rows := pq.read_table(path).to_pylist())
    write_table(path, rows, **options)


def edit_info(root, features=(), **changes):
    info = json.loads((path := root / "meta/info.json").read_text())
    info["features"].update(features)
    path.write_text(json.dumps(info | changes))


def png(image):
    Image.fromarray(image).save(data := io.BytesIO(), "PNG", compress_level=1)
    return {"bytes": data.getvalue(), "path": "frame.png"}


def lerobot(root, version=3, lengths=(6, 4, 5), camera="video", columns=(), video=(), **parquet):
    """A step's serial is its `index`. `columns` maps further names to functions of that."""
    starts = [0, *itertools.accumulate(lengths)]
    spans = [range(*pair) for pair in itertools.pairwise(starts)]
    makers = {"observation.state": lambda i: [i / 1, -i / 1], "action": lambda i: [i / 2]}
    makers |= {TOP: lambda i: png(frames([i])[0])} if camera == "image" else {}
    makers = {key: make for key, make in (makers | dict(columns)).items() if make}
    rows, entries = [], []
    for number, span in enumerate(spans):
        own = {"episode_index": number, "task_index": number % 2}
        rows += [own | {"index": i} | {key: make(i) for key, make in makers.items()} for i in span]
        entries.append({"episode_index": number, "tasks": [TASKS[number % 2]], "length": len(span)})
        if version == 3:
            entries[-1] |= {"data/chunk_index": 0, "data/file_index": 0}
            entries[-1] |= {"dataset_from_index": span.start, "dataset_to_index": span.stop}
            clip = {"chunk_index": 0, "file_index": 0}
            clip |= {"from_timestamp": span.start / FPS, "to_timestamp": span.stop / FPS}
            entries[-1] |= {f"videos/{TOP}/{key}": value for key, value in clip.items()}
    for number, span in enumerate(spans if version == 2 else [range(starts[-1])]):
        write_table(root / DATA[version].format(number), rows[span.start : span.stop], **parquet)
        if camera == "video":
            write_video(root / VIDEO[version].format(number), frames(span), **dict(video))
    write_table(root / EPISODES[version], entries)
    tasks = [{"task_index": i, "task": task} for i, task in enumerate(TASKS)]
    write_table(root / ("meta/tasks.jsonl" if version == 2 else "meta/tasks.parquet"), tasks)
    features = {TOP: {"dtype": camera, "shape": [64, 64, 3]}} if camera else {}
    info = {"codebase_version": {2: "v2.1", 3: "v3.0"}[version], "fps": FPS, "features": features}
    info |= {"total_episodes": len(lengths), "total_frames": starts[-1], **_TEMPLATES[version]}
    (root / "meta/info.json").write_text(json.dumps(info))
    return root
