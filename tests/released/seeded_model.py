"""A model with every kind of state: trained weights, moving statistics, dropout's seed and Adam's moments."""

import keras
from keras import layers


def build_model():
    hidden = [layers.Dense(16, use_bias=False), layers.BatchNormalization(), layers.ReLU(), layers.Dropout(0.2)]
    return keras.Sequential([keras.Input((12,)), *hidden, layers.Dense(3)])
