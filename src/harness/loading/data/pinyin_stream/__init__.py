"""`data=pinyin_stream`: samples for a pinyin input method, made on the fly from Chinese text."""
