"""relvqa's native format, the region store."""

from collections.abc import Iterator

from relvqa.data.regions.search import RegionSearch
from relvqa.data.store import RegionFile, is_store, open_store


def find_regions(search: RegionSearch) -> Iterator[RegionFile]:
    # A store that is specified as a single file may have any suffix.
    pattern = ".*" if search.region_index.root.is_file() else r".*\.(h5|hdf5)"
    for path in filter(is_store, search.list_files(pattern)):
        search.claim_files([path])
        store = open_store(path)
        yield store
        if store.grid is not None:
            yield store.to_grid_file()
