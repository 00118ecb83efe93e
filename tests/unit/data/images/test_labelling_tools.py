"""Exports of labelling tools train as they were saved, and nothing in them is left out unasked."""

import json
import re

import numpy as np
import pytest

from raynpu import InputError
from tests.support.images import folders, planned, save, save_coco
from tests.unit.data.images.test_labels import BLACK, THIRDS, labels_of, paletted, sides

NAMES = ["background", "leaf", "stem"]
COLORS = [(0, 0, 0), (250, 50, 83), (52, 209, 183)]
LABELMAP = "# label:color_rgb:parts:actions\nbackground:0,0,0::\nleaf:250,50,83::\nstem:52,209,183::\n"
POLYGONS = "0 0 0 0.33333 0 0.33333 1 0 1\n1 0.66667 0 1 0 1 1 0.66667 1\n"


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def rooted(layout, root):
    return {"data": {"layout": layout, "root": str(root)}}


def cvat_masks(root, subsets=("default",)):
    write(root / "labelmap.txt", LABELMAP)
    for subset in subsets:
        save(root / f"JPEGImages/{subset} 1.png", BLACK)
        save(root / f"SegmentationClass/{subset} 1.png", np.array(COLORS, np.uint8)[THIRDS])
        write(root / f"ImageSets/Segmentation/{subset}.txt", f"{subset} 1\n")
    return rooted("voc", root)


def cvat_coco(root, subsets=("Train", "Validation")):
    for subset in subsets:
        save(root / f"images/{subset}/a.png", BLACK)
        save_coco(root / f"annotations/instances_{subset}.json", {1: "leaf", 2: "stem"}, sides(1, 2))
    return rooted("coco", root)


def cvat_yolo(root, subsets=("Train", "Validation")):
    for subset in subsets:
        save(root / f"images/{subset}/a.png", BLACK)
        write(root / f"labels/{subset}/a.txt", POLYGONS)
        write(root / f"{subset}.txt", f"data/images/{subset}/a.png\n")
    write(root / "data.yaml", "".join(f"{each}: {each}.txt\n" for each in subsets) + "names: [leaf, stem]\npath: .")
    return rooted("yolo", root)


def roboflow_masks(root, subsets=("train", "valid")):
    for subset in subsets:
        save(root / subset / "a_jpg.rf.0f.jpg", BLACK)
        save(root / subset / "a_jpg.rf.0f_mask.png", THIRDS)
        write(root / subset / "_classes.csv", 'Pixel Value, Class\n0, background\n1," leaf"\n2, stem,\n,')
    return rooted("folders", root)


def roboflow_yolo(root):
    save(root / "train/images/a.png", BLACK)
    write(root / "train/labels/a.txt", POLYGONS)
    write(
        root / "data.yaml", "train: ../train/images\nval: ../valid/images\nnames: [leaf, stem]\nroboflow: {version: 1}"
    )
    return rooted("yolo", root)


def label_studio_coco(root):
    save(root / "images/1f-a.png", BLACK)
    save_coco(root / "result.json", {0: "leaf", 1: "stem"}, sides(0, 1), names=["../../media/upload/3/1f-a.png"])
    return rooted("coco", root)


def label_studio_yolo(root):
    save(root / "images/a.png", BLACK)
    write(root / "labels/a.txt", POLYGONS)
    write(root / "classes.txt", "leaf\nstem\n")
    return rooted("yolo", root)


def labelme(root, subsets=("",)):
    boxes = {"leaf": [[0, 0], [9, 19]], "stem": [[20, 0], [29, 19]]}
    shapes = [{"label": name, "shape_type": "rectangle", "points": points} for name, points in boxes.items()]
    for subset in subsets:
        save(root / subset / "a.png", BLACK)
        write(root / subset / "a.json", json.dumps({"imagePath": "a.png", "shapes": shapes}))
    return rooted("labelme", root)


def plain_masks(root):
    save(root / "images/a.png", BLACK)
    save(root / "masks/a.png", THIRDS)
    return folders(root, NAMES)


@pytest.mark.parametrize(
    ("export", "has_val"),
    [
        (cvat_masks, False),
        (lambda root: cvat_masks(root, ["Train", "Validation"]), True),
        (lambda root: cvat_masks(root, ["first batch"]), False),
        (lambda root: cvat_masks(root) and folders(root, None, ["train"], "JPEGImages", "SegmentationClass"), False),
        (cvat_coco, True),
        (cvat_yolo, True),
        (roboflow_masks, True),
        (lambda root: roboflow_masks(root) and folders(root, None, ["train"], "train", "train"), False),
        (roboflow_yolo, False),
        (label_studio_coco, False),
        (label_studio_yolo, False),
        (lambda root: labelme(root, ["Train", "Val"]), True),
    ],
)
def test_an_export_gives_its_names_labels_and_splits(tmp_path, export, has_val):
    task = planned(export(tmp_path))
    assert task.classes[1:] == NAMES[1:] and not task.data_spec.left_out(["train", "val"])
    assert len(task.dataset("train")) == 1 and np.array_equal(labels_of(task), THIRDS)
    assert np.array_equal(labels_of(task, "val"), THIRDS) if has_val else task.dataset("val") is None


class TestLabelmap:
    @pytest.mark.parametrize("mask", [paletted(THIRDS, COLORS), paletted(2 - THIRDS, COLORS[::-1]), THIRDS])
    def test_palettes_and_indices_follow_it_and_its_colours_stay_with_the_model(self, tmp_path, mask):
        layer = cvat_masks(tmp_path)
        save(tmp_path / "SegmentationClass/default 1.png", mask)
        task = planned(layer)
        assert np.array_equal(labels_of(task), THIRDS) and task.config.data.colors == COLORS

    @pytest.mark.parametrize(
        "text",
        [
            "\ufeff" + LABELMAP.replace("\n", "\r\n\r\n"),
            LABELMAP.replace("background:0,0,0::\n", ""),
            LABELMAP.replace("::", "").replace(",", ", "),
            LABELMAP.replace("83::", "83:tip,base:wilting"),
        ],
    )
    def test_as_people_save_it(self, tmp_path, text):
        layer = cvat_masks(tmp_path)
        write(tmp_path / "labelmap.txt", text)
        task = planned(layer)
        assert task.classes == NAMES and np.array_equal(labels_of(task), THIRDS)

    @pytest.mark.parametrize(
        ("color", "said"),
        [
            ("52,209", "Line 4 of"),
            ("52,209,183::\nA note", "Line 5 of"),
            ("250,50,83", "one colour"),
            ("1,2,3", r"labelmap\.txt lacks"),
        ],
    )
    def test_a_bad_colour_is_named(self, tmp_path, color, said):
        layer = cvat_masks(tmp_path)
        write(tmp_path / "labelmap.txt", LABELMAP.replace("52,209,183::", color))
        with pytest.raises(InputError, match=said):
            planned(layer)

    def test_a_list_of_classes_orders_and_picks_by_name(self, tmp_path):
        layer = cvat_masks(tmp_path)
        assert np.array_equal(labels_of(planned(layer, "data.classes=[soil, stem, leaf]")), (3 - THIRDS) % 3)
        task = planned(layer, "data.classes=[background, stem]")
        assert np.array_equal(labels_of(task), THIRDS == 2)
        assert task.data_spec.left_out(["train"]) == {"train/other_classes": 1}
        with pytest.raises(InputError, match=r"has the class 'leaf', and data\.classes has 'root'"):
            planned(layer, "data.classes=[background, root, stem]")

    def test_another_exports_order_and_colours_are_matched_by_name(self, tmp_path):
        cvat_masks(tmp_path / "other")
        write(tmp_path / "other/labelmap.txt", "background:0,0,0::\nstem:250,50,83::\nleaf:52,209,183::")
        val = folders(tmp_path / "other", None, ["val"], "JPEGImages", "SegmentationClass")
        assert np.array_equal(labels_of(planned(val, cvat_masks(tmp_path)), "val"), (3 - THIRDS) % 3)


@pytest.mark.parametrize(
    ("export", "stray", "kind"),
    [
        (plain_masks, "images/b.png", "unlabelled_images"),
        (plain_masks, "masks/b.png", "orphan_labels"),
        (plain_masks, "images/b.heic", "other_formats"),
        (labelme, "b.png", "unlabelled_images"),
        (labelme, "b.json", "orphan_labels"),
        (label_studio_yolo, "labels/b.txt", "orphan_labels"),
        (lambda root: cvat_masks(root, ["default", "more"]), "ImageSets/Segmentation/more.txt", "other_subsets"),
        (lambda root: cvat_coco(root, ["Train", "more"]), "annotations/instances_more.json", "other_subsets"),
        (lambda root: cvat_yolo(root, ["Train", "more"]), "data.yaml", "other_subsets"),
        (lambda root: labelme(root, ["train", "more"]), "more", "other_subsets"),
        (lambda root: roboflow_masks(root, ["train", "more"]), "more", "other_subsets"),
    ],
)
def test_what_cannot_be_used_is_refused_until_the_user_leaves_it_out(tmp_path, export, stray, kind):
    layer = export(tmp_path)
    path = tmp_path / stray
    if path.suffix == ".png":
        save(path, THIRDS)
    elif not path.exists():
        write(path, '{"shapes": [], "imagePath": "b.png"}' if path.suffix == ".json" else POLYGONS)
    with pytest.raises(InputError, match=re.escape(str(path))) as refusal:
        planned(layer)
    task = planned(layer, re.findall(r'"(data\.leave_out=.*)"', str(refusal.value))[0])
    assert len(task.dataset("train")) == 1 and task.data_spec.left_out(["train", "val"]) == {f"train/{kind}": 1}


@pytest.mark.parametrize(("export", "image"), [(plain_masks, "images/b.png"), (labelme, "b.png")])
def test_good_parts_without_labels_are_background_on_request(tmp_path, export, image):
    layer = export(tmp_path)
    save(tmp_path / image, BLACK)
    task = planned(layer, "data.unlabelled_is_background=true")
    assert task.data_spec.pixel_counts("train").tolist() == [0, 800, 200, 200] and not task.data_spec.left_out(
        ["train"]
    )


def test_two_of_a_servers_paths_do_not_become_one_image(tmp_path):
    layer = label_studio_coco(tmp_path)
    save_coco(tmp_path / "result.json", {0: "leaf", 1: "stem"}, sides(0, 1), names=["/1/1f-a.png", "/2/1f-a.png"])
    with pytest.raises(InputError, match="both would be"):
        planned(layer)


def test_splits_may_share_their_folder_of_masks(tmp_path):
    for split in ("train", "val"):
        save(tmp_path / f"{split}/{split}.png", BLACK)
        save(tmp_path / f"masks/{split}.png", THIRDS)
    task = planned(*(folders(tmp_path, 3, [split], split) for split in ("train", "val")))
    assert not task.data_spec.left_out(["train", "val"])


@pytest.mark.parametrize(
    ("export", "stray"), [(cvat_coco, "images/Train/b.png"), (cvat_masks, "SegmentationClass/b.png")]
)
def test_what_a_list_omits_is_counted(tmp_path, export, stray):
    layer = export(tmp_path)
    save(tmp_path / stray, BLACK)
    assert planned(layer).data_spec.left_out(["train", "val"]) == {"train/unlisted_images": 1}


class TestMasksOf255:
    @staticmethod
    def masks(root, *values):
        for number, (left, right) in enumerate(values):
            save(root / f"images/{number}.png", BLACK)
            save(root / f"masks/{number}.png", np.array([0, left, right], np.uint8)[THIRDS])

    @pytest.mark.parametrize("whites", [1, 7])
    def test_beside_masks_of_0_and_1_both_kinds_are_named_and_both_remedies_work(self, tmp_path, whites):
        self.masks(tmp_path, *[(255, 0)] * whites, *[(1, 0)] * (8 - whites))
        with pytest.raises(InputError, match=rf"0\.png, hold only 0 and 255, while .*{whites}\.png") as refusal:
            planned(folders(tmp_path))
        as_class, as_void = re.findall(r'"(data\.label_map=.*?)"', str(refusal.value))
        assert planned(folders(tmp_path), as_class).data_spec.pixel_counts("train")[2] == 8 * 200
        assert planned(folders(tmp_path), as_void).data_spec.pixel_counts("train")[0] == whites * 200

    def test_in_val_alone_they_are_refused_too(self, tmp_path):
        self.masks(tmp_path / "train", (1, 0))
        self.masks(tmp_path / "val", (255, 0))
        with pytest.raises(InputError, match=r"val/masks/0\.png, hold only 0 and 255"):
            planned(*(folders(tmp_path / split, 2, [split]) for split in ("train", "val")))

    def test_a_border_on_good_and_bad_parts_is_ignored(self, tmp_path):
        self.masks(tmp_path, *[(255, 0)] * 7, (255, 1))
        assert planned(folders(tmp_path)).data_spec.pixel_counts("train")[0] == 8 * 200

    def test_masks_without_any_foreground_are_refused(self, tmp_path):
        self.masks(tmp_path, (0, 0))
        with pytest.raises(InputError, match="nothing to learn"):
            planned(folders(tmp_path))
