//go:build !(linux && cgo)

package nvidia

import "errors"

func readThisMachine() (*System, error) {
	return nil, errors.New("this program cannot load NVML, since it was built without cgo or not for Linux")
}
