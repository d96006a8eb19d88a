def test_lists_each_built_in_backend_as_usable_or_not(cli):
    result = cli("backends", "--json").json
    assert result["backends"]["cpu"]["origin"] == "built-in"
    assert {"cpu", "reference", "cuda", "opencl"} <= result["backends"].keys() ^ result["unavailable"].keys()
    text = cli("backends").out
    assert result["backends"]["cpu"]["device"] in text
    assert all(f"{name} is unavailable" in text for name in result["unavailable"])
