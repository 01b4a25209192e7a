"""The user's own data: image folders, .npz files and plug-ins."""
