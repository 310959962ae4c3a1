#!/bin/bash
# Installs the sdist, a wheel and the git checkout into clean environments outside the checkout, with PyTorch
# alone and with JAX alone, and then the release wheel. Each must pass the self-check and train.
#   installs.sh PYTHON PYTHON_3.12 SDIST [RELEASE_WHEEL]
set -euo pipefail
python=$1 python312=$2 sdist=$(realpath "$3") release=${4:+$(realpath "$4")}
root=$(realpath "$(dirname "$0")/../..")
checkout="git+file://$root@$(git -C "$root" rev-parse HEAD)#egg=twinattn"
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
unset PYTHONPATH
# make's compiler name and a build folder inside the source let ccache match.
# pip's cache then builds each source once.
export TWINATTN_BACKENDS=cpu CXX=${CXX:-c++} SKBUILD_BUILD_DIR=build/wheel PIP_CACHE_DIR=$scratch/cache
grep -v '^#' "$root/requirements/base.txt" >pins.txt

# try ENVIRONMENT FRAMEWORK REQUIREMENT [GPU_KERNELS]
try() {
  local bin=$scratch/$1/bin framework=$2 requirement=$3
  echo "--- $1: $requirement"
  "$bin/pip" install -q -c pins.txt "$requirement"
  "$bin/python" -m twinattn | tee report.txt
  grep -q 'forward and backward on cpu: ok' report.txt
  grep -q "GPU kernels: ${4:-none}" report.txt
  "$bin/python" -I "$root/tests/packaging/train_installed.py" "$framework"
  "$bin/pip" uninstall -qy twinattn
}

for framework in torch jax; do
  environment=$framework-alone
  "$python" -m venv "$environment"
  try "$environment" "$framework" "twinattn[$framework] @ file://$sdist"
  [[ -d wheels ]] || "$environment/bin/pip" wheel -q --no-deps --wheel-dir wheels "twinattn @ file://$sdist"
  try "$environment" "$framework" wheels/*.whl
  try "$environment" "$framework" "$checkout"
done

if [[ $release ]]; then
  "$python312" -m venv release
  try release jax "${release}[jax]" cuda
fi
