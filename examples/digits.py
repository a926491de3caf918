"""What the small examples share: scikit-learn's handwritten digits (from UCI), and a model."""

import chainer
import chainer.links as L
from sklearn.datasets import load_digits


def load():
    """1,797 images of 8 x 8 pixels from 0 to 1, and their labels."""
    digits = load_digits()
    return (digits.images / 16).astype("f"), digits.target.astype("i")


def classifier():
    return L.Classifier(
        chainer.Sequential(L.Linear(64, 64), chainer.functions.relu, L.Linear(64, 10))
    )


COLUMNS = ["epoch", "iteration", "main/loss", "validation/main/accuracy"]
