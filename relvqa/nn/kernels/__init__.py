"""Fast paths of the layers. Each is tested against its plain form, which `relvqa.nn.fast.plain` selects."""
