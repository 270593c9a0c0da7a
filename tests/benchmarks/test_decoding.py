import json

from benchmarks import decoding


def test_every_way_to_decode_is_timed_and_gives_stocks_answers(base_folder, tmp_path, capsys):
    rows = [{"instruction": f"Count to {i}.", "input": "!" * i, "output": "1 2"} for i in range(7)]
    (data := tmp_path / "rows.json").write_text(json.dumps(rows))
    sizes = "--tokens 12 --repeats 1 --prompts 5 --examples 2 --max_new_tokens 4 --batch_size 2"
    decoding.main([str(data), "--model", str(base_folder), *sizes.split()])
    lines = capsys.readouterr().out.splitlines()
    ours = [line.strip("| ").split(" | ") for line in lines if line.startswith(("| commands.", "| LoRAModule."))]
    assert len(ours) == 6 and all(float(cells[2]) > 0 for cells in ours)
    assert [cells[3] for cells in ours[-2:]] == ["5", "5"]
