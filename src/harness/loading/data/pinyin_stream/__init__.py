"""Samples for a pinyin input method, made on the fly from a Chinese corpus."""
