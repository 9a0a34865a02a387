"""Fine-tunes a pretrained sentence encoder through keras-hub, to tell the topic of a quotation.

    python examples/fine_tune.py --data /usr/share/games/fortunes

`--data` is a folder of fortune files; Debian's package `fortunes` has them. It needs the extra `hub`, and
downloads all-MiniLM-L6-v2 (90 MB, by Sentence Transformers) from Hugging Face. Kill it at any time and run the
same command again: it ends with the same weights.
"""

import argparse
import hashlib
import pathlib
import re

import keras
import keras_hub
import numpy as np

import stationkeep as sk

PRESET = "hf://sentence-transformers/all-MiniLM-L6-v2"
TOPICS = ("computers", "food", "law", "sports")
PER_TOPIC = 140


def load_data(folder: pathlib.Path) -> tuple[np.ndarray, np.ndarray]:
    """Quotations, each with the number of the file that it is in. The topics take turns."""
    columns = []
    for path in (folder / topic for topic in TOPICS):
        text = path.read_text(encoding="utf-8-sig", errors="replace")
        quotations = [" ".join(part.split()) for part in re.split(r"(?m)^%[ \t]*$", text) if part.strip()]
        if len(quotations) < PER_TOPIC:
            raise ValueError(
                f"{path} has {len(quotations)} quotations between lines of `%`, not {PER_TOPIC}."
            )
        columns.append(quotations[:PER_TOPIC])
    return np.array(columns, object).T.ravel(), np.tile(np.arange(len(TOPICS)), PER_TOPIC)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", required=True, type=pathlib.Path, help="the folder of fortune files")
    parser.add_argument("--model-dir", default="runs/fine_tune")
    parser.add_argument("--preset", default=PRESET, help="a keras-hub preset, or its folder")
    arguments = parser.parse_args()
    try:
        texts, labels = load_data(arguments.data.expanduser())
    except (OSError, ValueError) as error:
        parser.error(str(error))

    keras.utils.set_random_seed(0)
    model = keras_hub.models.TextClassifier.from_preset(arguments.preset, num_classes=len(TOPICS))
    model.preprocessor.sequence_length = 48
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.Adam(1e-4), loss, metrics=["accuracy"], jit_compile=False)
    # Before: model.fit(texts, labels, batch_size=16, epochs=3, validation_split=0.2, verbose=2)
    history = sk.fit(
        model, texts, labels, batch_size=16, epochs=3, validation_split=0.2, verbose=2,
        model_dir=arguments.model_dir, checkpoint_interval=10, max_to_keep=2,
    )  # fmt: skip

    digest = hashlib.sha256(b"".join(weight.tobytes() for weight in model.get_weights())).hexdigest()
    print(f"Validation accuracy by epoch: {history.history['val_accuracy']}; weights: {digest[:16]}")


if __name__ == "__main__":
    main()
