package main

import (
	"errors"
	"maps"
	"os"
	"slices"
	"strings"

	"github.com/spf13/pflag"

	"github.com/hiercoll/hiercoll/hier"
	"github.com/hiercoll/hiercoll/internal/config"
)

// settingFlags is a flag for each setting that a user may give to all ranks: --shm for HIER_SHM.
type settingFlags map[string]*string

func addSettingFlags(flags *pflag.FlagSet) settingFlags {
	values := settingFlags{}
	for _, s := range config.Table {
		if !slices.Contains([]string{config.Rank, config.Size, config.Restarts, config.Addr, config.Join, config.Token, config.Node}, s.Name) {
			values[s.Name] = flags.String(s.Flag(), "", strings.ReplaceAll(s.Meaning, "`", "")+" ("+s.Name+")")
		}
	}
	return values
}

func (f settingFlags) given() config.Given {
	given := config.Given{}
	for name, value := range f {
		if *value != "" {
			given[name] = config.Entry{Text: *value, Source: "--" + config.Find(name).Flag()}
		}
	}
	return given
}

// load returns the settings in force, with the flags on top.
func (f settingFlags) load() (*config.Config, error) { return config.Load(f.given(), os.Environ()) }

func (f settingFlags) option() hier.Option {
	return func(o *config.Options) { maps.Copy(o.Given, f.given()) }
}

// oneCollective checks the arguments of a command that takes a collective's name.
func oneCollective(args []string) (string, error) {
	switch len(args) {
	case 0:
		return "allreduce", nil
	case 1:
		return args[0], nil
	}
	return "", errors.New("name one collective, such as allreduce; the rest goes in flags")
}
