package config

import (
	"fmt"
	"strings"
	"testing"
)

func TestPortRangesAsPeopleWriteThem(t *testing.T) {
	usual := PortRange{30000, 30100}
	for text, want := range map[string]PortRange{
		"30000-30100": usual, " 30000 - 30100\r": usual, `"30000-30100"`: usual, "'30000 : 30100'": usual, "30000:30100": usual,
		"30000–30100": usual, "30000..30100": usual, "30000-30100/tcp": usual, "30000": {30000, 30000}, "1-65535": {1, 65535}, "": {},
	} {
		c, err := Load(nil, []string{Ports + "=" + text})
		if err != nil || c.Ports != want {
			t.Errorf("%q gave %v, %v", text, c.Ports, err)
		}
		if again, _ := Load(c.Given, nil); again.Ports != want {
			t.Errorf("%q was passed on as %q", text, c.Given[Ports].Text)
		}
	}
}

func TestABadPortRangeSaysWhy(t *testing.T) {
	for text, want := range map[string]string{
		"30100-30000": "reversed: write 30000-30100", "0": "no port 0: use ports from 1 to 65535", "0-100": "no port 0",
		"65000-65536": "no port 65536", "1-99999999999999999999": "no port 9999", "30000-": "such as 30000-30100",
		"-5": "one range", "1-2,5-6": "one range", "1-2/udp": "TCP", "mlx5_0": "TCP ports",
	} {
		_, err := Load(nil, []string{Ports + "=" + text})
		if got := fmt.Sprint(err); !strings.Contains(got, want) || !strings.Contains(got, Ports) {
			t.Errorf("%q gave %v", text, err)
		}
	}
}
