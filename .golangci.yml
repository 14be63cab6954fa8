version: "2"
run:
  build-tags: [system]
linters:
  default: standard
  enable: [bodyclose, copyloopvar, errorlint, gocritic, misspell, nolintlint, revive, unconvert, unparam, usetesting]
  settings:
    errcheck:
      # Closing what was only read, or tidying up, has no error worth having.
      exclude-functions:
        - (io.Closer).Close
        - (net.Conn).Close
        - (net.Listener).Close
        - (*net.TCPConn).Close
        - (*net.conn).Close
        - (*os.File).Close
        - (*github.com/hiercoll/hiercoll/hier.Comm).Close
        - (*github.com/hiercoll/hiercoll/internal/comm.Comm).Close
        - os.Remove
        - os.RemoveAll
    staticcheck:
      checks: [all, -QF1008] # naming an embedded field can be clearer
    gocritic:
      disabled-checks: [dupSubExpr] # x != x is the test for NaN
    revive:
      rules:
        - name: exported
          arguments: [disableStutteringCheck]
        - name: package-comments
        - name: context-as-argument
          arguments: [{ allowTypesBefore: "*testing.T,testing.TB" }]
        - name: error-return
        - name: indent-error-flow
        - name: unreachable-code
        - name: var-naming
issues:
  max-issues-per-linter: 0
  max-same-issues: 0
formatters:
  enable: [gofmt]
