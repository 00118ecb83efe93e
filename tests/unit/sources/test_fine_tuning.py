"""`train.init_from` with other classes and other bands, and rare classes."""

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

import raynpu
from raynpu import InputError
from raynpu.driver.result import summary_rows
from raynpu.tasks import create_task
from tests.support.images import (
    SMALL,
    export_untrained,
    folders,
    planned,
    save,
    save_coco,
    save_raster,
    squares,
    task_for,
)
from tests.support.runs import ENGINES, TINY_LM, largest_difference

STILL = {"train": {"steps": 1, "batch_size": 2}, "optimizer.lr": 0, "data.crop_size": 64, "eval.enabled": False}
TINY_SEGFORMER = {"depths": [1] * 4, "hidden_sizes": [8, 8, 16, 16], "num_attention_heads": [1, 1, 2, 2]}
HEAD = "segmentation_head.0.weight"


@pytest.fixture(scope="module")
def source(module_train):
    """Its classes are background, circle, square and triangle."""
    return module_train(SMALL, {"model.aux_weight": 0.4, "model.loss.class_weights": [1, 2, 3, 4]})


@pytest.fixture
def photos(tmp_path):
    for index, labels in enumerate(squares(4)):
        save(tmp_path / f"images/{index}.png", np.dstack([labels * 100] * 3))
        save(tmp_path / f"masks/{index}.png", labels)
    return tmp_path


def from_(source):
    return {"train.init_from": str(getattr(source, "folder", source))}


def body_of(weights):
    return {name: value for name, value in weights.items() if "head" not in name and name.endswith(("weight", "bias"))}


@pytest.mark.parametrize(("engine", "workers"), [("ddp", 1), ("zero3", 2)])
@pytest.mark.parametrize("more", [[], ["hole"]], ids=["fewer", "as-many"])
@pytest.mark.thorough
def test_a_new_head_keeps_the_rows_of_classes_with_the_same_name(train, source, photos, caplog, engine, workers, more):
    layer = folders(photos, ["_background_", "triangle", "crack", *more])
    run = train(from_(source), STILL, layer, ENGINES[engine], workers=workers)
    then = source.weights()
    now = run.weights()
    for name in (HEAD, "segmentation_head.0.bias", "aux_head.4.weight"):
        assert torch.equal(now[name][:2], then[name][[0, 3]]) and not torch.equal(now[name][2], then[name][2])
    assert largest_difference(body_of(now), body_of(then)) == 0
    assert "Rows kept by name: _background_, triangle. New rows: crack" in caplog.text
    assert train.config(from_(source), layer).model.loss.class_weights is None


def test_the_same_classes_keep_the_head_and_the_class_weights(train, source, photos):
    layers = from_(source), STILL, folders(photos, None)
    layers[2]["data"].pop("classes")
    assert torch.equal(train(*layers).weights()[HEAD], source.weights()[HEAD])
    assert train.config(*layers, name="other").model.loss.class_weights == [1, 2, 3, 4]


def test_names_that_the_data_brings_replace_the_models_and_the_run_resumes(train, source, photos):
    square = {"category_id": 1, "segmentation": [[0, 0, 9, 0, 9, 9]]}
    save_coco(photos / "train.json", {1: "square"}, [square], (64, 64), ["0.png"])
    layers = (
        from_(source),
        STILL,
        {"data.train": {"images": str(photos / "images"), "masks": str(photos / "train.json")}},
    )
    assert torch.equal(train(*layers).weights()[HEAD], source.weights()[HEAD][[0, 2]])
    assert train(*layers, "train.steps=2").result["step"] == 2


def test_the_first_convolution_is_adapted_to_other_bands(train, source, photos, caplog):
    for index, labels in enumerate(squares(4)):
        (photos / f"images/{index}.png").unlink()
        save_raster(photos / f"images/{index}.tif", np.dstack([labels.astype("uint16") * 1000] * 6))
    name = "encoder.model.conv1.0.weight"
    now = train(from_(source), STILL, folders(photos, 3)).weights()[name]
    then = source.weights()[name]
    torch.testing.assert_close(now.sum(1), then.sum(1))
    assert now.shape[1] == 6 and "adapted to 6 bands" in caplog.text


@pytest.mark.parametrize("engine", ["ddp", "fsdp"])
def test_a_frozen_encoder_keeps_its_weights_and_its_statistics(train, source, photos, engine):
    options = {"model.freeze_encoder": True, "optimizer.lr": 0.01, "train.steps": 2}
    now = train(from_(source), STILL, folders(photos, 3), options, ENGINES[engine], workers=2).weights()
    then = source.weights()
    same = {name for name in then if torch.equal(now[name], then[name])}
    assert same == {name for name in then if name.startswith("encoder.")}


def test_a_changed_model_starts_from_the_stock_one_with_other_classes(train, source, photos):
    run = train(
        from_(source),
        {"task": "tests.support.own:ChangedSegmenter"},
        STILL,
        folders(photos, ["background", "square", "x"]),
    )
    assert torch.equal(run.weights()[HEAD][:2], source.weights()[HEAD][[0, 2]])


@pytest.mark.parametrize(
    ("layer", "said"),
    [
        ({"model.encoder": "test_efficientnet"}, "does not fit this model"),
        ({"task": "lm"}, "is a segmentation model"),
    ],
)
def test_a_model_that_does_not_fit_is_refused(train, source, photos, layer, said):
    with pytest.raises(InputError, match=said):
        train(from_(source), folders(photos, 3), layer)


def test_a_language_model_is_refused(train, photos):
    with pytest.raises(InputError, match="is a language model"):
        train(from_(train(TINY_LM, name="lm")), SMALL)


def tiles_of(root, side, factor=1, bands=4):
    labels = next(squares(1, side))
    save_raster(root / "images/a.tif", np.dstack([(labels.astype("uint16") * 1000 + 500) * factor] * bands))
    save(root / "masks/a.png", labels)
    return root


@pytest.mark.parametrize(
    ("side", "layer", "crop"),
    [(200, {}, 192), (40, {}, 64), (700, {}, 512), (700, {"data.resize": [96, 128]}, 96)],
)
def test_the_default_crop_suits_the_images(tmp_path, side, layer, crop):
    assert task_for(folders(tiles_of(tmp_path, side), 3), layer).config.data.crop_size == crop


class TestTheSourcesSettingsForData:
    CLASSES = ("land", "roof", "road")

    @pytest.fixture(scope="class")
    @classmethod
    def model(cls, tmp_path_factory):
        root = tiles_of(tmp_path_factory.mktemp("source"), 200)
        augment = {"rare_crops": 0.5, "scale": [1, 1], "flip": False, "base_size": 200, "color_jitter": 0.1}
        data = {"crop_size": 128, "augment": augment, "bands": [4, 1], "label_map": {9: 1}, "ignore_index": 7}
        export_untrained(task_for(SMALL, folders(root, list(cls.CLASSES)), {"data": data}), root / "model")
        return root / "model"

    def data_of(self, train, model, root, classes, *layers):
        return create_task(train.config(from_(model), folders(root, list(classes)), *layers)).config.data

    def test_they_are_the_defaults_for_other_classes(self, train, model, tmp_path):
        then = self.data_of(train, model, model.parent, self.CLASSES)
        now = self.data_of(train, model, tiles_of(tmp_path, 200), "abc", "data.augment.flip=true")
        assert (now.crop_size, now.bands, now.augment.rare_crops, now.value_range) == (128, (4, 1), 0.5, (0, 4095))
        assert now.augment == then.augment.model_copy(update={"flip": True}) != then.augment
        assert (now.label_map, now.ignore_index) == ({}, 255)

    def test_what_labels_mean_holds_for_the_same_classes(self, train, model, tmp_path):
        now = self.data_of(train, model, tiles_of(tmp_path, 200), self.CLASSES)
        assert (now.label_map, now.ignore_index) == ({9: 1}, 7)
        assert self.data_of(train, model, tmp_path, self.CLASSES, "data.label_map={8: 2}").label_map == {8: 2}

    def test_what_does_not_suit_the_new_images_is_worked_out_again(self, train, model, tmp_path):
        now = self.data_of(train, model, tiles_of(tmp_path, 200, factor=16), "abc", "data.resize=[96,96]")
        assert (now.crop_size, now.augment.base_size, now.value_range) == (96, None, (0, 65535))


class TestHuggingFaceSegFormer:
    @pytest.fixture
    def model(self, tmp_path):
        torch.manual_seed(0)
        names = {0: "wall", 1: "sky", 2: "crack", 3: "road"}
        config = transformers.SegformerConfig(
            **TINY_SEGFORMER, decoder_hidden_size=16, id2label=names, initializer_range=0.3
        )
        model = transformers.SegformerForSemanticSegmentation(config).eval()
        model.save_pretrained(tmp_path / "hf")
        transformers.SegformerImageProcessor(image_mean=[0.5] * 3, image_std=[0.25] * 3).save_pretrained(
            tmp_path / "hf"
        )
        return model

    def test_it_predicts_as_transformers_does(self, model, tmp_path):
        image = np.random.default_rng(0).integers(256, size=(64, 96, 3), dtype=np.uint8)
        logits = model((torch.from_numpy(image).permute(2, 0, 1)[None] / 255 - 0.5) / 0.25).logits
        expected = torch.nn.functional.interpolate(logits, (64, 96), mode="bilinear").argmax(1)[0].numpy()
        assert (raynpu.predict(tmp_path / "hf", image, "cluster.device=cpu") == expected).mean() > 0.999
        assert len(np.unique(expected)) > 1

    def test_it_is_tuned_on_other_classes_and_exported_for_transformers(self, train, model, photos):
        run = train({"task": "segmentation"}, from_(photos / "hf"), STILL, folders(photos, ["road", "crack", "oil"]))
        tuned = transformers.SegformerForSemanticSegmentation.from_pretrained(run.folder / "model")
        processor = transformers.SegformerImageProcessor.from_pretrained(run.folder / "model")
        image = np.asarray(Image.open(photos / "images/0.png"))
        seen = processor(Image.fromarray(image), return_tensors="np").pixel_values[0].transpose(1, 2, 0)
        np.testing.assert_allclose(seen, (image / 255 - 0.5) / 0.25, atol=1e-6)
        assert tuned.config.id2label == {0: "road", 1: "crack", 2: "oil"}
        assert largest_difference(tuned.segformer.state_dict(), model.segformer.state_dict()) == 0
        assert torch.equal(tuned.decode_head.classifier.weight[:2], model.decode_head.classifier.weight[[3, 2]])
        assert np.array_equal(
            *(
                raynpu.predict(at, photos / "images/0.png", "cluster.device=cpu")
                for at in (run.folder, run.folder / "model")
            )
        )

    def test_an_encoder_alone_gets_a_new_decoder(self, train, photos, caplog):
        model = transformers.SegformerForImageClassification(transformers.SegformerConfig(**TINY_SEGFORMER))
        model.save_pretrained(photos / "hf")
        weights = train(from_(photos / "hf"), STILL, folders(photos, 3)).weights()
        assert all(
            torch.equal(weights[f"encoder.{name}"], value) for name, value in model.segformer.state_dict().items()
        )
        assert "and so new: decoder, segmentation_head" in caplog.text

    @pytest.mark.parametrize("setting", ["model.arch=unet", "model.encoder=resnet18"])
    def test_another_network_is_refused(self, train, model, photos, setting):
        with pytest.raises(InputError, match="Hugging Face SegFormer"):
            train(from_(photos / "hf"), STILL, folders(photos, 3), setting)


class TestARareClass:
    @pytest.fixture
    def parts(self, tmp_path):
        """One of twelve has a defect, which no model could see."""
        for index in range(12):
            labels = np.zeros((200, 200), np.uint8)
            labels[150:156, 20:26] = index == 7
            save(tmp_path / f"images/{index:02}.png", np.full((200, 200, 3), 20 * index, np.uint8))
            save(tmp_path / f"masks/{index:02}.png", labels)
        return folders(tmp_path, ["good", "defect"], ("train", "val"))

    def test_crops_are_drawn_to_hold_it_by_their_seed_alone(self, parts):
        def holding(share, seeds):
            task = planned(parts, {"data.augment.rare_crops": share})
            return [task.data_spec.augment(task.dataset("train")[seed % 12], seed)[1].max() == 1 for seed in seeds]

        half = holding(0.5, range(100))
        assert sum(holding(0, range(100))) < 5 and 35 < sum(half) < 65
        assert holding(0.5, range(99, -1, -1)) == half[::-1]

    @pytest.mark.thorough
    def test_the_summary_and_the_first_overlay_show_that_it_is_missed(self, train, parts):
        run = train(SMALL, parts, {"train.steps": 25, "optimizer.lr": 0.05, "eval.enabled": True}, workers=2)
        assert summary_rows(run.returned)["Worst class"] == "defect, with an IoU of 0.0000. Never predicted: defect"
        (folder,) = run.folder.glob("artifacts/val/*")
        # Only the picture of the part with the defect has any red, which marks what is wrong.
        sheets = [
            np.asarray(Image.open(folder / f"overlay-{place}.png").convert("RGB")).astype(int) for place in (0, 1)
        ]
        assert [(sheet[..., 0] - sheet[..., 1] > 100).any() for sheet in sheets] == [True, False]
