"""Writers for each region format, as its publisher writes it."""

import base64
import json
import pickle

import h5py
import lmdb
import numpy as np
from support import dump_json, write_ban

from relvqa.data.store import write_store


def format_coco_id(image):
    return f"COCO_train2014_{image.id:012d}"


def encode_base64(array):
    return base64.b64encode(np.ascontiguousarray(array)).decode()


def write_tsv(directory, images, lxmert=False):
    lines = []
    for image in images:
        start = [format_coco_id(image), *image.size[::-1], *["AAAA"] * 4] if lxmert else [image.id, *image.size]
        lines.append(
            "\t".join(map(str, [*start, len(image.boxes), encode_base64(image.boxes), encode_base64(image.features)]))
        )
    (directory / "regions.tsv.0").write_bytes("\r\n".join([*lines, ""]).encode())


def create_npz_writer(keys, transposed=False):
    def write_npz(directory, images):
        for image in images:
            values = image.features.T if transposed else image.features, image.boxes, *image.size
            np.savez(
                directory / f"{format_coco_id(image)}.jpg.npz",
                info={"pickled": 1},
                **dict(zip(keys, values, strict=True)),
            )

    return write_npz


def build_mmf_info(image):
    return {"bbox": image.boxes, "image_width": image.size[0], "image_height": image.size[1], "num_boxes": np.int64(1)}


def write_npy(directory, images):
    for image in images:
        np.save(directory / f"{format_coco_id(image)}.npy", image.features)
        np.save(directory / f"{format_coco_id(image)}_info.npy", build_mmf_info(image))


def write_lmdb(directory, images):
    with lmdb.open(str(directory / "coco.lmdb")) as database, database.begin(write=True) as transaction:
        transaction.put(b"keys", pickle.dumps([]))
        for protocol, image in enumerate(images):
            record = build_mmf_info(image) | {"features": image.features}
            transaction.put(f"train2014/{format_coco_id(image)}".encode(), pickle.dumps(record, protocol % 6))


def write_gqa(directory, images):
    info = {}
    for shard, part in enumerate((images[:5], images[5:])):
        with h5py.File(directory / f"gqa_objects_{shard}.h5", "w") as file:
            for name, column in (("features", 1), ("bboxes", 2)):
                file[name] = np.stack([np.pad(i[column], ((0, 10 - len(i[column])), (0, 0))) for i in part])
        for row, image in enumerate(part):
            info[image.id] = {"file": shard, "idx": row, "objectsNum": len(image.boxes), "width": 640, "height": 480}
    dump_json(directory / "gqa_objects_info.json", info)


def pad_rows(array, value=0):
    return np.pad(array, ((0, 10 - len(array)), (0, 0)), constant_values=value)


def write_gqa_merged(directory, images, **storage):
    """As MAC's merge.py, with non-zero padding, which only the counts identify."""
    with h5py.File(directory / "gqa_objects.h5", "w") as file:
        file.create_dataset("features", data=[pad_rows(image.features, 7) for image in images], **storage)
        file["bboxes"] = [pad_rows(image.boxes) for image in images]
    size = {"width": 640, "height": 480}
    info = {i.id: {"index": row, "idx": 0, "objectsNum": len(i.boxes), **size} for row, i in enumerate(images)}
    dump_json(directory / "gqa_objects_merged_info.json", info)


def write_mmf_gqa(directory, images):
    """As MMF's convert_gqa_to_vqa.py."""
    for image in images:
        record = {"boxes": pad_rows(image.boxes), "feats": pad_rows(image.features, 7), "n_objects": len(image.boxes)}
        np.save(directory / f"{image.id}.npy", record | {"image_id": image.id, "height": 480, "width": 640})


def write_vinvl(directory, images, inline=False):
    """The download's two files, or the one that the detector's convert_predictions_to_tsv writes."""
    features, predictions = [], []
    for image in images:
        objects = [{"rect": box.tolist(), "class": "cup", "conf": 0.5} for box in image.boxes]
        for item, feature in zip(objects, image.features, strict=True):
            item.update({"feature": encode_base64(feature)} if inline else {})
        size = {} if inline else {"image_h": 480, "image_w": 640}
        predictions.append(f"{image.id}\t{json.dumps(size | {'objects': objects})}\n")
        features.append(f"{image.id}\t{len(image.boxes)}\t{encode_base64(image.features)}\n")
    (directory / "predictions.tsv").write_text("".join(reversed(predictions)))
    if inline:
        (directory / "hw.tsv").write_text("".join(f'{i.id}\t[{{"height": 480, "width": 640}}]\n' for i in images))
    else:
        (directory / "features.tsv").write_text("".join(features))


def write_volta(directory, images):
    """As convert_coco_lmdb.py, which pickles the cells of each TSV row."""
    with lmdb.open(str(directory / "feat.lmdb")) as database, database.begin(write=True) as transaction:
        for image in images:
            row = {"img_h": "480", "img_w": "640", "num_boxes": str(len(image.boxes)), "cls_prob": None}
            row |= {"boxes": encode_base64(image.boxes), "features": encode_base64(image.features)}
            transaction.put(str(image.id).encode(), pickle.dumps(row))


def write_json_index(directory, images):
    write_ban(directory / "train.hdf5", images).unlink()
    dump_json(directory / "ids/train_imgid2idx.json", {image.id: row for row, image in enumerate(images)})


def cast_to_float64(images, *fields):
    return [image._replace(**{part: getattr(image, part).astype("f8") for part in fields}) for image in images]


WRITERS = {
    "store": lambda directory, images: write_store(directory / "regions.h5", images),
    "adaptive": lambda directory, images: write_ban(
        directory / "train.hdf5", images, index_directory=directory / "imgids"
    ),
    "compressed": lambda directory, images: write_ban(directory / "train.hdf5", images, compression="gzip"),
    "tsv": write_tsv,
    "lxmert": lambda directory, images: write_tsv(directory, images, lxmert=True),
    "openvqa": create_npz_writer(("x", "bbox", "image_w", "image_h"), transposed=True),
    "openvqa-gqa": create_npz_writer(("x", "bbox", "width", "height")),
    "rosita": create_npz_writer(("x", "boxes", "image_w", "image_h")),
    "npy": write_npy,
    "lmdb": write_lmdb,
    "gqa": write_gqa,
    "gqa-merged": write_gqa_merged,
    "gqa-merged-compressed": lambda directory, images: write_gqa_merged(directory, images, compression="gzip"),
    "mmf-gqa": write_mmf_gqa,
    "vinvl": write_vinvl,
    "vinvl-detector": lambda directory, images: write_vinvl(directory, images, inline=True),
    "volta": write_volta,
    "json-index": write_json_index,
    "float64-boxes": lambda directory, images: write_tsv(directory, cast_to_float64(images, "boxes")),
}


def assert_regions_equal(regions, images):
    assert len(regions.index) == len(images)
    for image in images:
        graph = regions.graph(regions.index[str(image.id)])
        assert np.array_equal(graph.x, image.features) and np.array_equal(graph.box, image.boxes)
        assert graph.image_size.tolist() == [list(image.size)]
