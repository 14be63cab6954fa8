package gpuipc

import "github.com/hiercoll/hiercoll/internal/gpu/cuda"

// WrapDriver puts something between this package and the driver.
func WrapDriver(wrap func(cuda.Driver) cuda.Driver) {
	loadDriver = func() (cuda.Driver, error) {
		driver, err := cuda.Load()
		return wrap(driver), err
	}
}

// Within runs body in the communicator's context.
func (c *Comm) Within(body func(cuda.Driver) error) error {
	return c.within(func() error { return body(c.driver) })
}

// BytesSentOnLane counts what this rank has carried to other nodes.
func (c *Comm) BytesSentOnLane() int64 { return c.lane.Stats().BytesSent }
