"""How much memory training needs on each Mac: the model's size (`models`), the bytes that DeepSpeed keeps
for it (`footprint`), and the configs that this assumes (`plans`)."""
