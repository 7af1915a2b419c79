"""What a release offered is still there. No line of `data/surface.txt` is changed or removed."""

from pathlib import Path

from tests import surface

RELEASED = (Path(__file__).parent / "data" / "surface.txt").read_text().splitlines()


def test_every_released_name_flag_route_variable_and_field_remains(sdk, talker, tmp_path):
    names = [line.split()[0] for line in RELEASED if " sets " in line]
    offered = {
        *surface.python_names(),
        *surface.flags(),
        *surface.routes(),
        *surface.variables(names),
        *surface.json_fields(talker.path, tmp_path),
    }
    assert len(RELEASED) > 400
    assert [line for line in RELEASED if line not in offered] == []
