# For the scripts that test freestep beside other packages. They need uv on the PATH.

# enter_environment NAME PYTHON PACKAGE...
enter_environment() {
  local folder=${XDG_CACHE_HOME:-$HOME/.cache}/freestep-tests/$1
  [[ -d $folder ]] || uv venv -q --python "$2" "$folder"
  source "$folder/bin/activate"
  uv pip install -q --compile-bytecode "${@:3}"
}
