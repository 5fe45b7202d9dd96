"""Stock transformers models, with heads that work in fp32."""
