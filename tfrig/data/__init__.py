"""Training data on the host: IDX folders, .npz and CSV files, and the built-in MNIST."""

from tfrig.data.dataset import Dataset
from tfrig.data.load import load_dataset, load_sample
from tfrig.data.mnist import sample_file

__all__ = ["Dataset", "load_dataset", "load_sample", "sample_file"]
