// Package ignored keeps the signals that a command inherited as ignored, as under nohup or after & in a script.
//
// Before main runs, Go's runtime puts its own handler on all of them but SIGHUP, SIGINT and
// those of job control. It tells nobody what was there, and children then get the default action.
package ignored
