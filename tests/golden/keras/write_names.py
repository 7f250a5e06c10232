"""Write the checkpoints in `names/`. It needs tensorflow and tf-keras, and nothing of torchtpuemb.

- `two_*`: a subclassed model whose layer `position` is called "embedding", and whose `embedding` is not.
- `renamed_*`: one step of each optimizer, under a name that does not tell its class.
- `accumulated`: four batches of Adam that make two steps.

`expected.npz` has the two tables, and the accumulated one after a third step by `gradient`.
"""

import shutil
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
import tf_keras

HERE = Path(__file__).parent / "names"
CLASSES = ["Adagrad", "Adadelta", "Adam", "Adamax", "Nadam", "Adafactor", "Ftrl", "Lion", "Muon"]
OPTIMIZERS = {kind.lower(): (kind, {}) for kind in CLASSES} | {
    "momentum": ("SGD", {"momentum": 0.9}),
    "rms_prop": ("RMSprop", {"momentum": 0.5}),
}
VERSIONS = {
    "legacy": (tf_keras, tf_keras.optimizers.legacy),
    "keras_2": (tf_keras, tf_keras.optimizers),
    "keras_3": (keras, keras.optimizers),
}
ids, gradients = np.arange(3), np.random.default_rng(0).normal(size=(5, 3, 2)).astype(np.float32)
expected = {"gradient": gradients[4]}


def trained(model, optimizer, batches):
    model.compile(optimizer, lambda y, out: tf.reduce_sum(y * out), run_eagerly=True)
    for gradient in gradients[:batches]:
        model.train_on_batch(ids, gradient)
    return model


def one_table(library, name):
    inputs = library.Input((), dtype="int32")
    return library.Model(inputs, library.layers.Embedding(3, 2, name=name)(inputs))


def two_tables(library):
    class Two(library.Model):
        def __init__(self):
            super().__init__()
            self.position, self.embedding = library.layers.Embedding(3, 2), library.layers.Embedding(3, 2)

        def call(self, ids):
            return self.position(ids) + 2 * self.embedding(ids)

    library.backend.clear_session()
    return Two()


for version, (library, optimizers) in VERSIONS.items():
    library.utils.set_random_seed(0)
    models = {
        name: trained(
            one_table(library, f"{name}_table"), getattr(optimizers, kind)(name="opt", **settings), 1
        )
        for name, (kind, settings) in OPTIMIZERS.items()
        if hasattr(optimizers, kind)
    }
    tf.train.Checkpoint(**models).write(str(HERE / f"renamed_{version}"))
    if version == "legacy":
        continue
    model = trained(two_tables(library), optimizers.Adam(0.1), 1)
    for name in ("position", "embedding"):
        expected[f"{version}/{name}"] = getattr(model, name).get_weights()[0]
    tf.train.Checkpoint(model=model).write(str(HERE / f"two_{version}"))
    folder = HERE / f"two_{version}_saved_model"
    (model.export if library is keras else model.save)(str(folder))
    for file in (folder / "variables").iterdir():  # the rest is never read
        file.rename(HERE / (folder.name + file.suffix))
    shutil.rmtree(folder)

optimizer = keras.optimizers.Adam(0.1, epsilon=1e-8, gradient_accumulation_steps=2)
model = trained(one_table(keras, "t"), optimizer, 4)
tf.train.Checkpoint(model=model).write(str(HERE / "accumulated"))
for _ in range(2):
    model.train_on_batch(ids, gradients[4])
np.savez_compressed(HERE / "expected.npz", accumulated=model.get_weights()[0], **expected)
