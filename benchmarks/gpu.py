"""Prints what the protection costs on one GPU, against Keras 3's `model.fit`. Run it with `make benchmark-gpu`.

Each contender has a process, so that its peak memory is its own, and they run one after the other. `--tiny` shrinks the
models, to try the script without a GPU.
"""

import argparse
import concurrent.futures
import multiprocessing
import statistics
import tempfile
import time

import numpy as np

EXECUTIONS = (1, 10, 50)


def mlp(keras, tiny):
    dense = keras.layers.Dense
    model = keras.Sequential(
        [keras.Input((784,)), dense(512, "relu"), dense(512, "relu"), dense(10, dtype="float32")]
    )
    return model, np.random.random((128, 784)).astype("float32"), (128,)


def resnet(keras, tiny):
    shape, rows = ((32, 32, 3), 2) if tiny else ((224, 224, 3), 64)
    body = keras.applications.ResNet50(weights=None, include_top=False, pooling="avg", input_shape=shape)
    layers = [keras.layers.Rescaling(1 / 255), body, keras.layers.Dense(10, dtype="float32")]
    model = keras.Sequential([keras.Input(shape, dtype="uint8"), *layers])
    return model, np.random.randint(0, 255, (rows, *shape), "uint8"), (rows,)


def transformer(keras, tiny):
    (width, depth, length, rows), layers = (64, 1, 8, 2) if tiny else (768, 12, 256, 16), keras.layers
    hidden = layers.Embedding(16_000, width)(tokens := keras.Input((length,), dtype="int32"))
    for _ in range(depth):
        normal = layers.LayerNormalization()(hidden)
        hidden += layers.MultiHeadAttention(width // 64, 64)(normal, normal, use_causal_mask=True)
        hidden += layers.Dense(width)(layers.Dense(4 * width, "gelu")(layers.LayerNormalization()(hidden)))
    model = keras.Model(tokens, layers.Dense(16_000)(layers.LayerNormalization()(hidden)))
    return model, np.random.randint(0, 16_000, (rows, length), "int32"), (rows, length)


# Each with its precision, and its steps in an epoch.
MODELS = {
    "MLP": (mlp, "mixed_float16", 2000),
    "ResNet-50": (resnet, "mixed_float16", 100),
    "Transformer": (transformer, "mixed_bfloat16", 100),
}


def measure(name, tiny, *, is_ours, averages=False, per_execution=1):
    """Returns the seconds of a step, the peak bytes on the GPU, and the seconds for which a checkpoint stalls."""
    import keras
    import tensorflow as tf

    import stationkeep as sk

    build, policy, steps = MODELS[name]
    keras.mixed_precision.set_global_policy("float32" if tiny else policy)
    (model, x, labels), steps = build(keras, tiny), 50 if tiny else steps
    data = tf.data.Dataset.from_tensors((x, np.random.randint(0, 10, labels))).repeat()
    optimizer = keras.optimizers.Adam(1e-4, use_ema=averages and not is_ours)
    if averages and is_ours:
        optimizer = sk.optimization.ExponentialMovingAverage(optimizer)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(optimizer, loss, steps_per_execution=per_execution)
    marks = []

    def mark(*_, **__):
        marks.append(time.perf_counter())

    clock = keras.callbacks.LambdaCallback(on_epoch_begin=mark, on_epoch_end=mark)
    options = {"epochs": 5, "steps_per_epoch": steps, "verbose": 0, "callbacks": [clock], "shuffle": False}
    with tempfile.TemporaryDirectory() as root:
        if is_ours:
            sk.fit(model, data, model_dir=root, max_to_keep=1, **options)
            stall = statistics.median(np.subtract(marks[4::2], marks[3:-1:2]))
        else:
            model.fit(data, **options)
            began = time.perf_counter()
            model.save_weights(f"{root}/last.weights.h5")
            stall = time.perf_counter() - began
    # The first epoch compiles, and the second follows the first save.
    step = statistics.median(np.subtract(marks[5::2], marks[4::2])) / steps
    has_gpu = tf.config.list_logical_devices("GPU")
    return np.array(
        [step, tf.config.experimental.get_memory_info("GPU:0")["peak"] if has_gpu else np.nan, stall]
    )


def alone(*arguments, **options):
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(measure, *arguments, **options).result()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--tiny", action="store_true")
    arguments = parser.parse_args()
    print("| Measure | Ours | Ratio |\n|---|---|---|")
    for name in arguments.only:
        given = name, arguments.tiny
        plain = {count: alone(*given, is_ours=False, per_execution=count) for count in EXECUTIONS}
        best = min(plain, key=lambda count: plain[count][0])
        ours = alone(*given, is_ours=True)
        averaged = [
            alone(*given, is_ours=each, averages=True, per_execution=1 if each else best)
            for each in (True, False)
        ]
        rows = [
            (f"a step, against `steps_per_execution={best}`", ours[0], plain[best][0], 1e3, "ms"),
            ("a step, against the default", ours[0], plain[1][0], 1e3, "ms"),
            ("a step with our EMA, against `use_ema=True`", averaged[0][0], averaged[1][0], 1e3, "ms"),
            ("peak memory on the GPU", ours[1], plain[best][1], 1e-6, "MB"),
            ("the stall of a checkpoint, against `save_weights`", ours[2], plain[best][2], 1e3, "ms"),
        ]
        for title, own, other, scale, unit in rows:
            print(f"| {name}: {title} | {own * scale:.4g} {unit} | {own / other:.2f}x |", flush=True)


if __name__ == "__main__":
    main()
