package config

import (
	"errors"
	"fmt"
	"math"
	"net"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"
	"unicode"
)

// A parser stores a setting's value and returns its one canonical spelling. Its
// error says which values are good.
type parser func(v *Values, text string) (canonical string, err error)

func text(field func(*Values) *string) parser {
	return func(v *Values, text string) (string, error) {
		*field(v) = text
		return text, nil
	}
}

func oneOf(field func(*Values) *string, good ...string) parser {
	return func(v *Values, text string) (string, error) {
		text = strings.ToLower(text)
		if !slices.Contains(good, text) {
			return "", fmt.Errorf("use one of %s", strings.Join(good, ", "))
		}
		*field(v) = text
		return text, nil
	}
}

// The values of a switch. Force is a third one of HIER_GPU_DIRECT.
const (
	On    = "on"
	Off   = "off"
	Force = "force"
)

// NetMPI is the value of HIER_NET that asks for the messages of the MPI that hiercoll is preloaded into.
const NetMPI = "mpi"

// The values of HIER_MPI, beside auto.
const (
	All  = "all"
	None = "none"
)

func parseSwitch(text string) (canonical string, err error) {
	switch strings.ToLower(text) {
	case "1", On, "true", "yes":
		return On, nil
	case "0", Off, "false", "no":
		return Off, nil
	}
	return "", errors.New("use on or off (also 1/0, true/false, yes/no)")
}

func onOff(field func(*Values) *bool) parser {
	return func(v *Values, text string) (string, error) {
		canonical, err := parseSwitch(text)
		*field(v) = canonical == On
		return canonical, err
	}
}

func onOffOr(third string, field func(*Values) *string) parser {
	return func(v *Values, text string) (canonical string, err error) {
		if strings.EqualFold(text, third) {
			canonical = third
		} else if canonical, err = parseSwitch(text); err != nil {
			return "", fmt.Errorf("%w, or %s", err, third)
		}
		*field(v) = canonical
		return canonical, nil
	}
}

func compression(v *Values, text string) (string, error) {
	if canonical, _ := parseSwitch(text); canonical == Off || strings.EqualFold(text, None) {
		text = Off
	} else if strings.EqualFold(text, "bfloat16") {
		text = "bf16"
	}
	return oneOf(func(v *Values) *string { return &v.Compress }, Off, "bf16", "int8")(v, text)
}

func number(least, most int, field func(*Values) *int) parser {
	return func(v *Values, text string) (string, error) {
		n, err := strconv.Atoi(text)
		if err != nil || n < least || n > most {
			return "", fmt.Errorf("use a whole number from %d to %d", least, most)
		}
		*field(v) = n
		return strconv.Itoa(n), nil
	}
}

func byteSize(least, most int, field func(*Values) *int) parser {
	return func(v *Values, text string) (string, error) {
		n, err := ParseSize(text)
		if err != nil || n < least || n > most {
			return "", fmt.Errorf("use a size such as 64k, from %s to %s", FormatSize(least), FormatSize(most))
		}
		*field(v) = n
		return FormatSize(n), nil
	}
}

func orAuto(inner func(int, int, func(*Values) *int) parser, least, most int, field func(*Values) *int) parser {
	return func(v *Values, text string) (string, error) {
		if strings.EqualFold(text, "auto") {
			*field(v) = Auto
			return "auto", nil
		}
		canonical, err := inner(least, most, field)(v, text)
		if err != nil {
			return "", fmt.Errorf("%w, or auto", err)
		}
		return canonical, nil
	}
}

func percentage(v *Values, text string) (string, error) {
	n, err := strconv.Atoi(strings.TrimSpace(strings.TrimSuffix(text, "%")))
	if strings.EqualFold(text, "off") || err == nil && n == 0 {
		v.SlowRank = 0
		return "off", nil
	} else if err != nil || n < 0 || n > 99 {
		return "", errors.New("use a whole percentage from 1 to 99, such as 25%, or off")
	}
	v.SlowRank = n
	return strconv.Itoa(n) + "%", nil
}

func duration(field func(*Values) *time.Duration) parser {
	return func(v *Values, text string) (string, error) {
		d, err := time.ParseDuration(strings.ToLower(strings.ReplaceAll(text, " ", "")))
		if err != nil || d < 0 {
			return "", errors.New("use a time with its unit, such as 30s, 10m or 1h, or 0 to wait for ever")
		}
		*field(v) = d
		return d.String(), nil
	}
}

// maxSocketName is what fits in a sockaddr_un.
const maxSocketName = 107

func isAddress(text string) bool {
	if strings.HasPrefix(text, "@") && len(text) > 1 && len(text) <= maxSocketName {
		return true
	}
	host, port, err := net.SplitHostPort(text)
	n, _ := strconv.Atoi(port)
	return err == nil && host != "" && n >= 1 && n <= math.MaxUint16
}

func rootAddress(v *Values, text string) (string, error) {
	if v.Addr = text; !isAddress(text) {
		return "", errors.New("use rank 0's host and a port from 1 to 65535, as in node0:29400 or [fd00::1]:29400")
	}
	return text, nil
}

// MaxJoinAddresses bounds HIER_JOIN, since a new rank tries them one after another.
const MaxJoinAddresses = 16

func joinAddresses(v *Values, text string) (string, error) {
	v.Join = strings.FieldsFunc(text, func(r rune) bool { return r == ',' || unicode.IsSpace(r) })
	if len(v.Join) == 0 || len(v.Join) > MaxJoinAddresses || slices.ContainsFunc(v.Join, func(a string) bool { return !isAddress(a) }) {
		return "", fmt.Errorf("use 1 to %d hosts of the job, each with a port, as in a:29401,b:29401, or @name for a job on one machine", MaxJoinAddresses)
	}
	return strings.Join(v.Join, ","), nil
}

func rank(v *Values, text string) (string, error) {
	if v.Rank, v.IsNew = Auto, strings.EqualFold(text, NewRank); v.IsNew {
		return NewRank, nil
	}
	canonical, err := number(0, MaxRanks-1, func(v *Values) *int { return &v.Rank })(v, text)
	if err != nil {
		return "", fmt.Errorf("%w, or %s", err, NewRank)
	}
	return canonical, nil
}

const sizeUnits = "kmgt"

var sizePattern = regexp.MustCompile(`^(\d+(?:\.\d+)?) *(?:([kmgt])i?)?b?$`)

// ParseSize reads a number of bytes. Every unit is a power of 1024, so 64k, 64KB and 64KiB are equal.
func ParseSize(text string) (int, error) {
	if match := sizePattern.FindStringSubmatch(strings.ToLower(strings.TrimSpace(text))); match != nil {
		size, _ := strconv.ParseFloat(match[1], 64) // an overflow gives Inf
		if unit := match[2]; unit != "" {
			size = math.Ldexp(size, 10*(1+strings.Index(sizeUnits, unit)))
		}
		if size < min(1<<53, math.MaxInt) && size == math.Trunc(size) {
			return int(size), nil
		}
	}
	return 0, fmt.Errorf("%q is not a whole number of bytes: write it like 4096, 64k, 64KiB or 1M", text)
}

// FormatSize writes a number of bytes exactly, in the largest unit that divides it.
func FormatSize(size int) string {
	unit := ""
	for _, next := range []string{"k", "M", "G", "T"} {
		if size == 0 || size%1024 != 0 {
			break
		}
		size, unit = size/1024, next
	}
	return strconv.Itoa(size) + unit
}

// WarnAfter is how long a wait lasts before it is logged, given the timeout.
func WarnAfter(timeout time.Duration) time.Duration {
	const usual = 30 * time.Second
	if timeout == 0 {
		return usual
	}
	return min(usual, timeout/2)
}

// HostLimit is how long a host may be silent, given the value of HostTimeout and the timeout of the call that needs it. Zero is for ever.
func HostLimit(hostTimeout, timeout time.Duration) time.Duration {
	if hostTimeout == Auto {
		return timeout
	}
	return hostTimeout
}
