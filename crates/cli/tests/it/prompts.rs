//! The prompt in training is the prompt in generation.
