"""Records launches, compiles them, and replays them on a GPU. It knows nothing of any one kernel."""
