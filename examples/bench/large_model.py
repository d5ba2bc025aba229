"""A model of 50 million parameters, for data with one feature."""

import keras


def build_model():
    wide = [keras.layers.Dense(7071, activation="tanh") for _ in range(2)]
    model = keras.Sequential([keras.Input((1,)), *wide, keras.layers.Dense(1)])
    model.compile(keras.optimizers.SGD(1e-5), "mse")
    return model
