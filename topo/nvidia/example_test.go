package nvidia_test

import (
	"fmt"

	"github.com/hiercoll/hiercoll/topo/nvidia"
)

func ExampleRead() {
	system, err := nvidia.Read()
	if err != nil {
		fmt.Println(err)
		return
	}
	for _, gpu := range system.GPUs {
		fmt.Println(gpu.Name, "is on NUMA node", gpu.NUMA)
	}
}

func ExamplePath_String() {
	fmt.Println(nvidia.Path{PCIe: "system"})
	// Output: PCIe (system), without peer access
}
