"""Dataset readers. Each format's `find` yields the `DatasetCandidate`s of a directory."""

FORMATS = (
    *("masks", "voc", "coco", "coco_instances", "coco_panoptic", "labelme", "cvat", "roboflow"),
    *("yolo", "tfds", "voc20", "coco_stuff", "lvis", "ade20k_150", "ade20k_847", "cityscapes"),
    *("pascal_context_59", "pascal_context_459", "bdd100k", "bdd100k_panoptic", "mapillary"),
    *("mapillary_v2", "gta5", "dark_zurich", "foggy_zurich"),
)
