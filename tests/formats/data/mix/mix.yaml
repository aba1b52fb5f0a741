dataset:
  chats: {ratio: 0.8, data_paths: [chats.jsonl]}
  captions: {ratio: 2, num: 20, data_paths: [captions.jsonl]}
