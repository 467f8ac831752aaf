"""fastai's quick start on a folder with train/, validation/ and test/. Prints each test answer."""

import json
import sys
from pathlib import Path

from fastai.vision import all as vision

if __name__ == "__main__":
    folder = Path(sys.argv[1])
    vision.set_seed(1)
    loaders = vision.ImageDataLoaders.from_folder(
        folder, valid="validation", item_tfms=vision.Resize(224)
    )
    learner = vision.vision_learner(loaders, vision.resnet18, metrics=vision.accuracy)
    with learner.no_bar():
        learner.fine_tune(5)
        test = loaders.test_dl(vision.get_image_files(folder / "test"), with_labels=True)
        scores, labels = learner.get_preds(dl=test)
    print(json.dumps({"label": labels.tolist(), "correct": (scores.argmax(1) == labels).tolist()}))
