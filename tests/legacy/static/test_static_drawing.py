from xml.etree import ElementTree

import framework as fw
from framework import static

SVG = "{http://www.w3.org/2000/svg}"


def test_a_drawing_has_every_node_and_edge_and_escapes_names(tmp_path):
    with static.program_guard(program := static.Program()):
        x = static.data('<script>&"é\x00', [None, 2])
        fw.sin(x) * x + 1
    program.draw(tmp_path / "a graph.svg")
    image = ElementTree.parse(tmp_path / "a graph.svg").getroot()
    labels = [group.find(f"{SVG}text").text for group in image.iter(f"{SVG}g")]
    assert labels == ['<script>&"é\N{REPLACEMENT CHARACTER}', "sin", "multiply", "constant", "add"]
    assert len(image.findall(f"{SVG}path")) == 5
    assert len({(box.get("x"), box.get("y")) for box in image.findall(f"{SVG}g/{SVG}rect")}) == 5
    assert program._repr_svg_() == (tmp_path / "a graph.svg").read_text("utf-8")


def test_empty_and_long_programs(tmp_path):
    assert ElementTree.fromstring(static.Program()._repr_svg_()).tag == f"{SVG}svg"
    with static.program_guard(program := static.Program()):
        x = static.data("x", [1])
        for _ in range(3000):
            x = fw.sin(x)
    assert program._repr_svg_() is None
    program.draw(tmp_path / "chain.svg")
    assert len(ElementTree.parse(tmp_path / "chain.svg").findall(f"{SVG}g")) == 3001
