"""The files of Transformers, diffusers and PEFT. None of them is imported before it is needed."""
