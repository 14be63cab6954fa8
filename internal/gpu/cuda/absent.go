//go:build !(linux && cgo)

package cuda

import "errors"

// Supported says that this build can load the driver.
const Supported = false

func load() (Driver, error) {
	return nil, errors.New("this program cannot load " + Library + ", since it was built without cgo or not for Linux: " +
		"build it on Linux with CGO_ENABLED=1 and a C compiler")
}
