"""`data=image_folder`: images in a folder for each class, or in one flat folder.

`index` lists the files, and `workload` makes a catalog and batches of them. An image is decoded
in one of two places: by Pillow in `reading`, or by DALI in `dali_graphs`.
"""
