"""Two loops for each cause of a slow loader. `run.is_cured` is the switch that follows the advice.

In each, that cause is the first thing to mend on a machine with two cores. Where the advice has a
parameter, the switch takes it from what watch printed, and has a default for when it printed none.
"""

import fcntl
import gc
import io
import json
import os
import random
import re
import threading
import time
import unicodedata
import wave
import zlib
from contextlib import contextmanager
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import torch
from PIL import Image, ImageEnhance, ImageFilter, ImageOps
from torch.nn.functional import avg_pool2d, interpolate
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import BatchSampler, DataLoader, IterableDataset

from benchmarks.accuracy import samples
from benchmarks.accuracy.cases.ranks import meeting_step
from benchmarks.accuracy.loop import case
from benchmarks.accuracy.samples import loader_of


def thumbnail(source, side=64):
    """Decode and shrink a picture, which is all that many of the loops need of a sample."""
    image = Image.open(source).convert("RGB")
    return torch.from_numpy(np.array(image.resize((side, side))))


@case("few_workers", needs=("torchvision",))
def imagenet_without_workers(run):
    from torchvision import datasets, transforms

    steps = [transforms.RandomResizedCrop(224), transforms.RandomHorizontalFlip()]
    steps += [transforms.ToTensor(), transforms.Normalize([0.45] * 3, [0.225] * 3)]
    folder = samples.image_folder(run, 400, 400, 300)
    dataset = datasets.ImageFolder(folder, transforms.Compose(steps))
    loader = DataLoader(dataset, 8, shuffle=True, **run.cured_options(num_workers=2))
    run.train(loader, step=25, epochs=1)


@case("few_workers")
def audio_with_one_worker(run):
    def write(path):
        with wave.open(str(path), "wb") as file:
            file.setparams((1, 2, 22050, 0, "NONE", ""))
            file.writeframes(np.random.default_rng(0).bytes(2 * 22050 * 5))

    path, window = run.made_once("speech.wav", write), np.hanning(400)
    filters = np.random.default_rng(0).random((201, 80))

    def read(index):
        with wave.open(str(path)) as file:
            sound = np.frombuffer(file.readframes(file.getnframes()), np.int16) / 32768
        sound = np.interp(np.linspace(0, len(sound), 80000), np.arange(len(sound)), sound)
        sound += 0.01 * np.random.default_rng(index).standard_normal(len(sound))
        frames = np.lib.stride_tricks.sliding_window_view(sound, 400)[::160] * window
        power = np.abs(np.fft.rfft(frames)) ** 2
        return np.log(power @ filters + 1e-6).astype(np.float32)

    options = {"num_workers": 1} | run.cured_options(num_workers=2)
    run.train(loader_of(read, 80, 4, **options), step=16, epochs=1)


@contextmanager
def on_cores(cores):
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, cores)
    try:
        yield
    finally:
        os.sched_setaffinity(0, before)


@case("few_cores")
def job_pinned_to_one_core(run):
    """An OpenMP runtime or a launcher has pinned the main process, and the workers inherit that."""
    path, cores = samples.jpeg_file(run, 320, 240), os.sched_getaffinity(0)

    def read(index):
        image = Image.open(path).convert("RGB")
        image = image.resize((224, 224), Image.Resampling.BILINEAR)
        image = ImageEnhance.Contrast(image).enhance(1.2)
        image = ImageOps.mirror(image.rotate(index % 20))
        return torch.from_numpy(np.array(image))

    with on_cores(cores if run.is_cured else {min(cores)}):
        run.train(loader_of(read, 66, 12), step=15, epochs=1)


@case("few_cores")
def workers_pinned_to_one_core(run):
    """`worker_init_fn` pins by rank where it should by worker, so that all share one core."""
    words, core = samples.vocabulary(), min(os.sched_getaffinity(0))
    record = zlib.compress(json.dumps({"text": samples.document(8000)}).encode())

    def read(index):
        text = json.loads(zlib.decompress(record))["text"]
        pieces = re.findall(r"\w+", unicodedata.normalize("NFKC", text).lower())
        tokens = [words[piece] for piece in pieces]
        return torch.tensor(tokens)

    def pin(worker):
        os.sched_setaffinity(0, {core})

    loader = loader_of(read, 70, 6, num_workers=4, worker_init_fn=None if run.is_cured else pin)
    run.train(loader, step=10, epochs=1)


@case("worker_restarts")
def index_opened_in_each_worker(run):
    """Each worker parses the annotations on its first sample, to keep them out of the parent."""
    rows = "".join(f"{number}.jpg,{number % 10}\n" for number in range(150_000))
    listing = run.made_once("labels.csv", lambda path: path.write_text(rows))
    path, labels = samples.jpeg_file(run, 96, 96), {}

    def read(index):
        if not labels:
            labels.update(row.split(",") for row in listing.read_text().splitlines())
        return thumbnail(path), int(labels[f"{index}.jpg"])

    loader = loader_of(read, 12, 8, **run.cured_options(persistent_workers=True))
    run.train(loader, step=15, epochs=6)


@case("worker_restarts")
def tokenizer_built_in_each_worker(run):
    """Epochs are short, as in few-shot fine-tuning, and `worker_init_fn` builds a tokenizer."""
    text, tokenizer = samples.document(128), {}

    def build(worker):
        tokenizer.update(samples.vocabulary(40_000))

    def read(index):
        return torch.tensor([tokenizer[word] for word in text.split()])

    options = run.cured_options(persistent_workers=True)
    run.train(loader_of(read, 10, 16, worker_init_fn=build, **options), step=20, epochs=7)


@contextmanager
def object_store(content, latency_s):
    """Serve these bytes on loopback, and give a function that downloads a key."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            time.sleep(latency_s(int(self.path[1:])))
            self.send_response(200)
            self.end_headers()
            self.wfile.write(content)

        def log_message(self, *_):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 128

    def download(key):
        connection = HTTPConnection(*server.server_address)
        connection.request("GET", f"/{key}")
        return io.BytesIO(connection.getresponse().read())

    with Server(("127.0.0.1", 0), Handler) as server:
        process = torch.multiprocessing.get_context("fork").Process(target=server.serve_forever)
        process.start()
        try:
            yield download
        finally:
            process.kill()
            process.join()


@case("slow_storage")
def images_from_object_store(run):
    with object_store(samples.jpeg_bytes(128, 128), lambda key: 0.02) as download:
        options = run.cured_options(num_workers=8)
        loader = loader_of(lambda index: thumbnail(download(index)), 70, 4, **options)
        run.train(loader, step=14, epochs=1)


def open_remote(path, latency_s):
    """Open a file as on a network file system, where each open is a round trip."""
    time.sleep(latency_s)
    return path.open("rb")


@case("slow_storage")
def small_files_on_network_disk(run):
    picture = samples.jpeg_file(run, 96, 96)
    label = run.made_once("label.json", lambda path: path.write_text('{"class": 3}'))

    def read(index):
        with open_remote(picture, 0.004) as image, open_remote(label, 0.004) as annotation:
            return thumbnail(image), json.load(annotation)["class"]

    options = {"num_workers": 3} | run.cured_options(num_workers=8)
    run.train(loader_of(read, 75, 12, **options), step=15, epochs=1)


@case("slow_code")
def heatmap_in_python(run):
    path = samples.jpeg_file(run, 160, 160)
    stored = np.zeros((128, 128), np.float32)

    def read(index):
        image, (x, y) = thumbnail(path, 128), divmod(index % 4096, 64)
        if run.is_cured:
            return image, stored
        heatmap = np.zeros((128, 128), np.float32)
        for row in range(128):
            heatmap[row] = [np.exp(-((row - y) ** 2 + (c - x) ** 2) / 50) for c in range(128)]
        return image, heatmap

    run.train(loader_of(read, 40, 12), step=18, epochs=1)


@case("slow_code")
def blur_before_resize(run):
    """The tiles are stored as arrays, so that nothing is decoded."""
    tile = np.asarray(samples.photo(900, 900))
    shrinks = not run.advice or bool(run.advised(r"(?i)(shrink|resize \w* ?(first|before))", ""))

    def read(index):
        image = Image.fromarray(tile)
        if not run.is_cured:
            image = image.filter(ImageFilter.GaussianBlur(4))
        image = image.resize((224, 224), Image.Resampling.NEAREST)
        if run.is_cured and shrinks:
            image = image.filter(ImageFilter.GaussianBlur(1))
        return torch.from_numpy(np.array(image))

    run.train(loader_of(read, 50, 2), step=15, epochs=1)


@case("large_images", needs=("torchvision",))
def image_folder_of_photos(run):
    from torchvision import datasets, transforms

    size = run.advised(r"draft\(.*?\((\d+, ?\d+)\)", "448, 448")

    def open_draft(path):
        image = Image.open(path)
        image.draft("RGB", tuple(map(int, size.split(","))))
        return image.convert("RGB")

    steps = [transforms.RandomResizedCrop(224), transforms.ToTensor()]
    options = {"loader": open_draft} if run.is_cured else {}
    folder = samples.image_folder(run, 56, 4000, 3000)
    dataset = datasets.ImageFolder(folder, transforms.Compose(steps), **options)
    run.train(DataLoader(dataset, 2, shuffle=True, num_workers=2), step=15, epochs=1)


@case("large_images", needs=("cv2",))
def opencv_reads_photos(run):
    import cv2

    cv2.setNumThreads(0)
    path = str(samples.jpeg_file(run, 3000, 2000))
    reduced = getattr(cv2, run.advised(r"(IMREAD_REDUCED_COLOR_\d)", "IMREAD_REDUCED_COLOR_4"))

    def read(index):
        image = cv2.imread(path, reduced if run.is_cured else cv2.IMREAD_COLOR)
        image = cv2.cvtColor(image, cv2.COLOR_BGR2RGB)
        return torch.from_numpy(cv2.resize(image, (224, 224), interpolation=cv2.INTER_AREA))

    run.train(loader_of(read, 44, 2), step=12, epochs=1)


def clip_start(index):
    return index * 37 % (samples.VIDEO_FRAMES - 8)


def stored_clips(run, width, height, length):
    """Return a function that reads clips from frames that are stored as an array."""
    path = run.made_once("frames.npy", lambda to: np.save(to, samples.video_frames(width, height)))
    frames = np.load(path, mmap_mode="r")
    return lambda index: torch.from_numpy(np.array(frames[clip_start(index) :][:length]))


def pyav_clips(path, length):
    import av

    def read(index):
        frames = []
        with av.open(str(path)) as container:
            stream = container.streams.video[0]
            start = int(clip_start(index) / stream.average_rate / stream.time_base)
            container.seek(start, stream=stream)
            for frame in container.decode(stream):
                if frame.pts >= start:
                    frames.append(frame.to_ndarray(format="rgb24"))
                if len(frames) == length:
                    break
        return torch.from_numpy(np.stack(frames))

    return read


@case("video_seeking", needs=("av",))
def pyav_seeks_clips(run):
    path = samples.video_file(run, 320, 240)
    read = stored_clips(run, 320, 240, 4) if run.is_cured else pyav_clips(path, 4)
    run.train(loader_of(read, 50, 6), step=18, epochs=1)


@case("video_seeking", needs=("av", "cv2"))
def opencv_seeks_frames(run):
    """Each sample is one frame of an episode, as in robot learning."""
    import cv2

    path = str(samples.video_file(run, 256, 256))

    def read(index):
        video = cv2.VideoCapture(path)
        video.set(cv2.CAP_PROP_POS_FRAMES, clip_start(index))
        _, frame = video.read()
        video.release()
        return torch.from_numpy(frame[None])

    loader = loader_of(stored_clips(run, 256, 256, 1) if run.is_cured else read, 50, 5)
    run.train(loader, step=15, epochs=1)


@case("row_formatting", needs=("datasets",))
def rows_as_python_lists(run):
    import datasets

    features = np.random.default_rng(0).random((200, 32768), np.float32)
    rows = datasets.Dataset.from_dict({"features": list(features)})
    if run.is_cured:
        rows = rows.with_format(run.advised(r"with_format\(.(numpy|torch)", "torch"))

    def read(index):
        return torch.as_tensor(rows[index % len(rows)]["features"])

    run.train(loader_of(read, 50, 10), step=15, epochs=1)


@case("row_formatting", needs=("datasets",))
def table_read_row_by_row(run):
    import datasets

    steps, batch_size, rng = 50, 128, np.random.default_rng(0)
    columns = {f"x{number}": rng.random(steps * batch_size, np.float32) for number in range(24)}
    rows = datasets.Dataset.from_dict(columns).with_format("numpy")

    def read(index):  # one index or, when cured, those of a batch
        return torch.from_numpy(np.stack(list(rows[index].values()), axis=-1))

    loader = loader_of(read, steps, batch_size)
    if run.is_cured:
        batches = BatchSampler(range(len(rows)), batch_size, drop_last=False)
        loader = DataLoader(loader.dataset, batch_size=None, sampler=batches, num_workers=2)
    run.train(loader, step=15, epochs=1)


@case("slow_collate")
def collate_pads_lists(run):
    tokens = torch.arange(2048)

    def pad_in_python(batch):
        longest = max(map(len, batch))
        return torch.tensor([[int(t) for t in row] + [0] * (longest - len(row)) for row in batch])

    def pad(batch):
        return pad_sequence(batch, batch_first=True)

    collate = pad if run.is_cured else pad_in_python
    loader = loader_of(lambda index: tokens[: 1024 + index % 1024], 66, 32, collate_fn=collate)
    run.train(loader, step=15, epochs=1)


@case("slow_collate")
def collate_tokenizes(run):
    words, texts = samples.vocabulary(), [samples.document(6000, seed) for seed in range(4)]

    def tokenize(batch):
        pieces = [re.findall(r"\w+|[^\w\s]", text) for text in batch]
        return torch.tensor([[words[piece] for piece in row][:1024] for row in pieces])

    rows, collate = (tokenize(texts), None) if run.is_cured else (texts, tokenize)
    loader = loader_of(lambda index: rows[index % 4], 50, 32, collate_fn=collate)
    run.train(loader, step=20, epochs=1)


@case("large_batches")
def float_images_in_memory(run):
    """The images were normalised in advance, so that the workers only stack and send them."""
    images = torch.randint(256, (32, 3, 384, 384), dtype=torch.uint8)
    if not run.is_cured:
        images = images / 255
    run.train(loader_of(lambda index: images[index % 32], 46, 32), step=12, epochs=1)


@case("large_batches")
def float_clips_from_arrays(run):
    frames = torch.from_numpy(samples.video_frames(224, 224))

    def read(index):
        clip = frames[clip_start(index) % 80 :][:32]
        return {"video": clip if run.is_cured else clip.float(), "label": index % 10}

    run.train(loader_of(read, 40, 3), step=15, epochs=1)


@case("too_many_threads")
def torch_threads_in_workers(run):
    """The script asks for a thread for each core of the large machine that it was written on."""
    image = torch.rand(1, 3, 160, 160)

    def set_threads(worker):
        torch.set_num_threads(1 if run.is_cured else 32)

    def read(index):
        view = interpolate(image, size=(128, 128), mode="bilinear")
        view = (view * 1.1 + 0.05).clamp(0, 1)
        view = view - avg_pool2d(view, 2).mean()
        return (view / view.std()).flip(-1)[0]

    run.train(loader_of(read, 40, 16, worker_init_fn=set_threads), step=8, epochs=1)


@case("too_many_threads", needs=("cv2",))
def opencv_threads_in_workers(run):
    import cv2

    tile = np.asarray(samples.photo(320, 320))

    def set_threads(worker):
        cv2.setNumThreads(0 if run.is_cured else 64)

    def read(index):
        image = cv2.GaussianBlur(tile, (3, 3), 0)
        image = cv2.cvtColor(image, cv2.COLOR_RGB2HSV)
        image = cv2.cvtColor(image, cv2.COLOR_HSV2RGB)
        image = cv2.GaussianBlur(image, (5, 5), 0)
        return torch.from_numpy(cv2.resize(image, (128, 128)))

    loader = loader_of(read, 60, 24, num_workers=4, worker_init_fn=set_threads)
    run.train(loader, step=8, epochs=1)


@case("slow_samples")
def a_few_huge_scans(run):
    """One picture in a hundred is a scan of 6 megapixels, saved as PNG."""
    small = samples.jpeg_file(run, 96, 96)
    huge = run.made_once(
        "scan.png", lambda to: samples.photo(3000, 2000).save(to, compress_level=1)
    )

    def read(index):
        return thumbnail(huge if index % 120 == 60 else small)

    run.train(loader_of(read, 155, 4, **run.cured_options(in_order=False)), step=14, epochs=1)


@case("slow_samples")
def a_few_cold_objects(run):
    """A few objects have left the store's cache, and take a hundred times as long."""
    content = samples.jpeg_bytes(96, 96)
    with object_store(content, lambda key: 0.35 if key % 46 == 25 else 0.003) as download:
        options = {"num_workers": 4} | run.cured_options(in_order=False)
        loader = loader_of(lambda index: thumbnail(download(index)), 150, 2, **options)
        run.train(loader, step=12, epochs=1)


def annotations(count):
    """Return a dataset's index as users hold it: a shuffled list of small containers."""
    rows = [{"id": number, "boxes": [[number, 0, 8, 8]]} for number in range(count)]
    random.Random(0).shuffle(rows)
    return rows


@case("garbage_collection")
def large_index_of_dicts(run):
    """Parsing a sample makes many containers, and each full collection walks the whole index."""
    index_rows = annotations(60_000)
    outlines = json.dumps([[[x, x + 1] for x in range(100)]] * 300)
    if run.is_cured:
        gc.freeze()

    def read(index):
        polygons = json.loads(outlines)
        return torch.tensor(polygons[0]), index_rows[index]["id"]

    run.train(loader_of(read, 50, 2), step=15, epochs=1)


@case("garbage_collection")
def collects_against_a_leak(run):
    """The dataset calls `gc.collect()` now and then, as forums advise when memory grows."""
    index_rows, path = annotations(30_000), samples.jpeg_file(run, 160, 160)
    if run.is_cured:
        gc.freeze()

    def read(index):
        if index % 24 == 0:
            gc.collect()
        return thumbnail(path), index_rows[index]["id"]

    run.train(loader_of(read, 54, 8), step=15, epochs=1)


@case("slow_rank", ranks=2)
def one_rank_has_long_documents(run):
    """The corpus was sorted by length, and then cut into a shard for each rank."""
    words = samples.vocabulary()
    text = samples.document(20_000 if run.rank == 1 and not run.is_cured else 2000)

    def read(index):
        return torch.tensor([words[piece] for piece in re.findall(r"\w+", text)][:512])

    run.train(loader_of(read, 60, 8, num_workers=1), meeting_step(18), epochs=1)


@case("slow_rank", ranks=3)
def one_rank_has_a_bad_mount(run):
    path = samples.jpeg_file(run, 96, 96)
    latency_s = 0.02 if run.rank == 2 and not run.is_cured else 0.001

    def read(index):
        with open_remote(path, latency_s) as file:
            return thumbnail(file)

    run.train(loader_of(read, 60, 4), meeting_step(20), epochs=1)


@case("stall")
def store_locked_by_a_writer(run):
    """In mid-epoch, a writer holds the lock of the data for two seconds."""
    path = samples.jpeg_file(run, 128, 128)

    def read(index):
        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH)
            return thumbnail(file)

    def hold_lock():
        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            time.sleep(2)

    def step():
        if run.step == 50 and not run.is_cured:
            threading.Thread(target=hold_lock).start()
        time.sleep(0.015)

    run.train(loader_of(read, 110, 8), step, epochs=1)


@case("stall")
def stream_waits_for_a_shard(run):
    """The download of one shard hangs for a while, and all the others are prompt."""

    def latency_s(shard):
        return 1.8 if shard == 6 and not run.is_cured else 0.002

    class Shards(IterableDataset):
        def __iter__(self):
            for shard in range(10):
                content = download(shard).getvalue()
                for _ in range(80):
                    yield thumbnail(io.BytesIO(content))

    with object_store(samples.jpeg_bytes(96, 96), latency_s) as download:
        run.train(DataLoader(Shards(), 8, num_workers=1), step=15, epochs=1)
