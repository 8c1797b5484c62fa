"""Embed texts with each folder as docs/serving.md shows, and print the embeddings as JSON.

sentence-transformers needs transformers 4 for ONNX, so this runs with the packages in models/real/clients.
"""

import json
import re
import sys
from pathlib import Path

sys.modules["diffusers"] = None  # Optimum would import it, and it needs a later huggingface_hub than Optimum does.

page = (Path(__file__).parents[2] / "docs" / "serving.md").read_text(encoding="utf-8")
exec(re.search(r"```python\n(from fastembed.*?)```", page, re.DOTALL)[1], guide := {})
texts, names = json.load(sys.stdin), ("with_sentence_transformers", "with_fastembed")
print(json.dumps([[[row.tolist() for row in guide[name](each, texts)] for each in sys.argv[1:]] for name in names]))
