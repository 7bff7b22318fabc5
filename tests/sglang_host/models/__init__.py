"""SGLang imports these in place of all its models."""
