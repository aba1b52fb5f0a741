"""Packing files into tar, zip and Parquet shards, the way that datasets are published."""

import io
import json
import tarfile
import zipfile

import pyarrow as pa
import pyarrow.parquet as pq

# The extension of each kind. A `webdataset` has flat keys, and a `.cls` member for each file.
KINDS = {
    "tar": ".tar",
    "webdataset": ".tar",
    "stored_zip": ".zip",
    "deflated_zip": ".zip",
    "parquet": ".parquet",
}


def classes_of(names):
    """Return the classes of files that are named `class/file`."""
    return sorted({name.partition("/")[0] for name in names})


def write_tar(path, members):
    """Write pairs of a name and bytes into a tar file."""
    with tarfile.open(path, "w") as archive:
        for name, data in members:
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))


def _write_parquet(path, files, classes, column, rows_per_group):
    """Write a column of media and a column of class numbers, as the Hugging Face Hub has them."""
    features = {
        column: {"_type": column.title()},
        "label": {"_type": "ClassLabel", "names": classes},
    }
    columns = {
        column: [{"bytes": data, "path": name.rpartition("/")[2]} for name, data in files.items()],
        "label": [classes.index(name.partition("/")[0]) for name in files],
    }
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    pq.write_table(pa.table(columns, metadata=metadata), path, row_group_size=rows_per_group)


def pack(folder, kind, files, shards=1, column="image", rows_per_group=3):
    """Divide `files`, bytes by `class/file`, among shards in this folder. Return their paths."""
    folder.mkdir(parents=True, exist_ok=True)
    names, classes = list(files), classes_of(files)
    paths = [folder / f"train-{shard:04}{KINDS[kind]}" for shard in range(shards)]
    for shard, path in enumerate(paths):
        numbers = range(len(names) * shard // shards, len(names) * (shard + 1) // shards)
        part = {names[number]: files[names[number]] for number in numbers}
        if kind == "tar":
            write_tar(path, part.items())
        elif kind == "webdataset":
            members = []
            for number, (name, data) in zip(numbers, part.items(), strict=True):
                label = classes.index(name.partition("/")[0])
                members.append((f"{number:06}.cls", str(label).encode()))
                members.append((f"{number:06}.{name.rpartition('.')[2]}", data))
            write_tar(path, members)
        elif kind == "parquet":
            _write_parquet(path, part, classes, column, rows_per_group)
        else:
            method = zipfile.ZIP_STORED if kind == "stored_zip" else zipfile.ZIP_DEFLATED
            with zipfile.ZipFile(path, "w", method) as archive:
                for name, data in part.items():
                    archive.writestr(name, data)
    return paths


def labelled_samples(loader, field):
    """Read an epoch, and return each sample's label and pixels, sorted."""
    return sorted(
        (int(batch["label"][row]), batch[field][row].numpy().tobytes())
        for batch in loader
        for row, id_ in enumerate(batch["sample_id"].tolist())
        if id_ >= 0
    )
