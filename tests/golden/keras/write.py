"""Write this folder. It needs tensorflow and tf-keras, and nothing of torchtpuemb.

Each optimizer fits an `Embedding` of its own, and the three steps are saved. `expected.npz` has the gradient
of a fourth step, and each table before and after it.
"""

from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
import tf_keras

HERE = Path(__file__).parent
OPTIMIZERS = {
    "adagrad": ("Adagrad", {"epsilon": 0.0}),
    "adadelta": ("Adadelta", {"rho": 0.9, "epsilon": 1e-3}),
    "adam": ("Adam", {"epsilon": 1e-8}),
    "adamax": ("Adamax", {}),
    "ftrl": ("Ftrl", {}),
    "lion": ("Lion", {}),
    "momentum": ("SGD", {"momentum": 0.9}),
    "rms_prop": ("RMSprop", {"epsilon": 1e-10}),
    "centered": ("RMSprop", {"momentum": 0.5, "centered": True, "epsilon": 1e-10}),
}
VERSIONS = {
    "legacy": (tf_keras, tf_keras.optimizers.legacy),
    "keras_2": (tf_keras, tf_keras.optimizers),
    "keras_3": (keras, keras.optimizers),
}

ids, gradients = np.arange(3), np.random.default_rng(0).normal(size=(4, 3, 2)).astype(np.float32)
expected = {"gradient": gradients[3]}
for version, (library, optimizers) in VERSIONS.items():
    library.utils.set_random_seed(0)
    models = {}
    for name, (kind, settings) in OPTIMIZERS.items():
        if hasattr(optimizers, kind):
            inputs = library.Input((), dtype="int32")
            models[name] = model = library.Model(
                inputs, library.layers.Embedding(3, 2, name=f"{name}_table")(inputs)
            )
            model.compile(getattr(optimizers, kind)(0.1, **settings), lambda y, out: tf.reduce_sum(y * out))
            model.fit(np.tile(ids, 3), gradients[:3].reshape(-1, 2), 3, shuffle=False, verbose=0)
    tf.train.Checkpoint(**models).write(str(HERE / version))
    for name, model in models.items():
        expected[f"{version}/{name}"] = np.stack([model.get_weights()[0]] * 2)
        model.train_on_batch(ids, gradients[3])
        expected[f"{version}/{name}"][1] = model.get_weights()[0]
np.savez_compressed(HERE / "expected.npz", **expected)
